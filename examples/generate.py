"""Fetch a Mamba-3 checkpoint from the Hugging Face Hub and continue prompts with it.

python examples/generate.py state-spaces/mamba3-siso-187m "The capital of France is" "Once upon a time"
"""

import argparse
import sys
from pathlib import Path

import torch
from demo import DEVICE, m3
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

END_OF_TEXT = "<|end_of_text|>"


def fetch_tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_file(name if Path(name).is_file() else hf_hub_download(name, "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id, or a folder")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--revision")
    parser.add_argument("--A-activation", choices=["heavy_tail", "softplus"], help="for weights that do not record it")
    parser.add_argument(
        "--tokenizer",
        default="meta-llama/Llama-3.1-8B",
        help="a Hub id, or a tokenizer.json. The default is that of the released models, and needs `hf auth login`",
    )
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    try:
        tokenizer = fetch_tokenizer(args.tokenizer)
        model = m3.Mamba3LM.from_pretrained(args.model, DEVICE, A_activation=args.A_activation, revision=args.revision)
        torch.manual_seed(args.seed)
        sequences = model.generate(
            [tokenizer.encode(prompt).ids for prompt in args.prompts],
            max_new_tokens=args.max_new_tokens,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            eos_token_id=tokenizer.token_to_id(END_OF_TEXT),
        )
    except (ImportError, OSError, ValueError) as error:
        sys.exit(str(error))
    print("\n\n".join(tokenizer.decode(sequence.tolist()) for sequence in sequences))


if __name__ == "__main__":
    main()
