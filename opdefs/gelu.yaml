name: gelu
doc: Gaussian error linear unit, exact or in its tanh approximation.
inputs: [x]
outputs: [y]
attrs:
  approximate: {type: enum, choices: [none, tanh], default: none}
forward: |
  low = maximum(x, -40)  # the result is 0 from there down, and -inf * 0 is not
  inner = low * (sqrt(8 / pi) + sqrt(8 / pi) * 0.044715 * low**2)
  gate = sigmoid(inner)  # (1 + tanh(inner / 2)) / 2
  tanh_form = low * gate
  cdf = 0.5 * erfc(-sqrt(0.5) * low)
  y = tanh_form if approximate == "tanh" else low * cdf
backward: |
  inner_slope = sqrt(8 / pi) + sqrt(72 / pi) * 0.044715 * low**2
  gate_slope = sigmoid(inner) * sigmoid(-inner) * inner_slope
  exact_slope = cdf + low * (sqrt(0.5 / pi) * exp(-0.5 * low**2))
  slope = gate + low * gate_slope if approximate == "tanh" else exact_slope
  dx = dy * where(x > 40, 1, slope)
