"""Chat with a small language model in the terminal. It is downloaded on the first run.

The default is SmolLM2-135M-Instruct, by Hugging Face (Apache 2.0). It is quick, and often wrong.
"""

import unicodedata

import cyclopts

import ranvier as rv
from ranvier import pretrained


def as_text(piece: str) -> str:
    """`piece` with escapes for its control characters, with which it could steer the terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) == "Cc" and char not in "\n\t" else char
        for char in piece
    )


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: int = 256,
    temperature: float = 0.3,
    seed: int = 0,
) -> None:
    """Answer each line that is typed, until Ctrl-D."""
    writer = pretrained.load(model)
    messages: list[dict[str, str]] = []
    while True:
        try:
            question = {"role": "user", "content": input("> ")}
        except (EOFError, KeyboardInterrupt):
            print()
            return
        answer = ""
        try:
            chat = [*messages, question]
            for piece in writer.stream(chat, max_tokens, temperature, top_p=0.9, seed=seed):
                print(as_text(piece), end="", flush=True)
                answer += piece
        except KeyboardInterrupt:  # Ctrl-C cuts an answer short.
            pass
        except rv.Error as error:  # Such as a chat that has outgrown the model's context.
            print(as_text(f"{error} The chat starts anew."))
            messages = []
            continue
        print()
        messages += [question, {"role": "assistant", "content": answer}]


if __name__ == "__main__":
    cyclopts.run(main)
