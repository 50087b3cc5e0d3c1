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
  cdf = 0.5 * erfc(-sqrt(0.5) * low)
  y = low * gate if approximate == "tanh" else low * cdf
backward: |
  if approximate == "tanh":
      pdf = sigmoid(inner) * sigmoid(-inner) * (sqrt(8 / pi) + sqrt(72 / pi) * 0.044715 * low**2)
      slope = gate + low * pdf
  else:
      slope = cdf + low * (sqrt(0.5 / pi) * exp(-0.5 * low**2))
  dx = dy * where(x > 40, 1, slope)
