"""SmolLM2-135M from transformers, on opgen's RMSNorm, SwiGLU, RoPE, loss and AdamW.

`python -m examples.smollm2` downloads the model (270 MB), checks its loss and gradients against
those of the stock model, teaches it one answer, and asks for that answer before and after.
"""

from __future__ import annotations

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from examples.optimizer import AdamW
from opgen import ops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its configuration, for a machine that cannot download it.
CONFIG: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000},
    "tie_word_embeddings": True,
    "pad_token_id": 2,
}


class RMSNorm(llama.LlamaRMSNorm):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> Any:
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)


class MLP(llama.LlamaMLP):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Any:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class Attention(llama.LlamaAttention):  # type: ignore[misc]
    """The stock class calls a global function for RoPE, which one model cannot replace."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        q, k, v = (
            project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = (each.unsqueeze(1) for each in position_embeddings)
        q, k = ops.rope(q, cos, sin), ops.rope(k, cos, sin)
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        kind = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(kind, llama.eager_attention_forward)
        options |= {"dropout": self.attention_dropout * self.training, "scaling": self.scaling}
        mixed, weights = attend(self, q, k, v, attention_mask, **options)
        return self.o_proj(mixed.flatten(-2)), weights


def next_token_loss(
    logits: Tensor,
    labels: Tensor,
    num_items_in_batch: Any = None,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Any:
    """The stock loss makes a float32 copy of half logits, and this one asks for a float32 sum."""
    targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
    with torch.autocast(logits.device.type):
        if num_items_in_batch is None:
            return ops.cross_entropy(logits, targets, axis=-1)
        return ops.cross_entropy(logits, targets, axis=-1, reduction="sum") / num_items_in_batch


def swapped(stock: Any) -> Any:
    """A model of the Llama family on opgen's ops. It shares the parameters of `stock`."""
    if stock.config.hidden_act != "silu":
        raise ValueError(f"SwiGLU needs the activation silu, not {stock.config.hidden_act}")
    model = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    classes = {each.__base__: each for each in (RMSNorm, MLP, Attention)}
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
    model.loss_function = next_token_loss
    return model


def load(device: str, random: bool = False, dtype: torch.dtype = torch.float32) -> Any:
    models: Any = transformers.AutoModelForCausalLM
    if random:
        return models.from_config(transformers.LlamaConfig(**CONFIG), dtype=dtype).to(device)
    return models.from_pretrained(NAME, dtype=dtype).to(device)


def differences(model: Any, stock: Any, tokens: Tensor) -> tuple[float, float]:
    """Relative to the stock model: that of the loss, and the largest of any gradient."""
    found = []
    for each in (model, stock):
        loss = each(tokens, labels=tokens).loss
        found.append([loss.detach(), *torch.autograd.grad(loss, list(each.parameters()))])
    errors = [float((a - b).float().norm() / b.float().norm()) for a, b in zip(*found)]
    return errors[0], float(torch.tensor(errors[1:]).max())


def train_step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    loss: Tensor = model(tokens, labels=tokens, use_cache=False).loss
    torch.autograd.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    stock, tokenizer = load(device), transformers.AutoTokenizer.from_pretrained(NAME)
    model = swapped(stock)

    def encoded(*turns: str) -> Any:
        chat = [{"role": r, "content": text} for r, text in zip(("user", "assistant"), turns)]
        asks = len(turns) == 1
        found: Any = tokenizer.apply_chat_template(
            chat, add_generation_prompt=asks, return_tensors="pt"
        )
        return found.input_ids.to(device)

    question = "What is opgen?"
    prompt, lesson = encoded(question), encoded(question, "It turns formulas into kernels.")

    def answer() -> Any:
        tokens = model.generate(prompt, max_new_tokens=20, do_sample=False)
        return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)

    loss, gradients = differences(model, stock, lesson)
    print(f"Against stock, the loss differs by {loss:.1e} and gradients by {gradients:.1e}.")
    assert loss < 1e-5 and gradients < 1e-3
    print(f"{question} {answer()}")
    optimizer = AdamW(model.parameters(), lr=1e-4)
    for step in range(8):
        print(f"step {step}: loss {train_step(model, optimizer, lesson):.4f}")
    print(f"{question} {answer()}")


if __name__ == "__main__":
    main()
