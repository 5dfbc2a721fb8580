"""GPT-2's greedy continuations, by Transformers in float32.

Running this file records them in `RECORDED`, and needs PyTorch and Transformers.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "data" / "gpt2_greedy.json"
PROMPTS = ["The lighthouse keeper", "def fibonacci(n):\n", "Ünïcödé, 漢字 and emoji 🙂 are"]
TOKENS = 24


def computed():
    from transformers import pipeline

    generate = pipeline("text-generation", "openai-community/gpt2", device="cpu")
    options = {"do_sample": False, "max_new_tokens": TOKENS, "clean_up_tokenization_spaces": False}
    return {prompt: generate(prompt, **options)[0]["generated_text"] for prompt in PROMPTS}


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(computed(), indent=1) + "\n", "utf-8")
