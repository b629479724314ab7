"""An LLM's answer, a list of tags: its tokens, decoding that can yield nothing else, and parsing free replies."""

import re
from collections.abc import Callable, Collection, Sequence

from tokenizers import Tokenizer

NONE = ("none", "-")
Choose = Callable[[list[list[int]], list[list[int]]], list[int]]  # rows and their allowed tokens, to a token each

_Word = tuple[tuple[int, ...], str | None, bool]  # tokens with the mark that follows; the tag; whether it ends the list


class Answers:
    def __init__(self, tokenizer: Tokenizer, tags: Sequence[str], end: int) -> None:
        self.tags, self.end = tags, end
        self._ids = lambda text: tuple(tokenizer.encode(text, add_special_tokens=False).ids)
        # Other people's prompts end their lists in other ways, and put no space before a tag.
        ends = {(end,), *(self._ids(mark)[:1] for mark in ("\n", "\n\n", "```"))}
        self.words: list[_Word] = [
            (self._ids(space + word) + mark, word if word in tags else None, mark in ends)
            for word in (*tags, *NONE)
            for space in (" ", "")
            for mark in sorted(ends) + [self._ids(",")] * (word in tags)
        ]

    def encode(self, tags: Collection[str]) -> list[int]:
        words = [self._ids(f" {word}") for word in [tag for tag in self.tags if tag in tags] or NONE[:1]]
        return [token for word in words[:-1] for token in word + self._ids(",")] + [*words[-1], self.end]

    def decode(self, prompts: list[list[int]], choose: Choose) -> list[list[str]]:
        """Greedy decoding within the valid lists. The model is asked only where it has a choice."""
        lists = [_List(prompt, self.words) for prompt in prompts]
        while waiting := [one for one in lists if one.words]:
            for one, token in zip(
                waiting, choose([o.row for o in waiting], [o.allowed() for o in waiting]), strict=True
            ):
                one.take(token)
        return [one.tags for one in lists]


class _List:
    """One answer being decoded. `words` are those that the tokens since the last comma may still become."""

    def __init__(self, prompt: list[int], words: list[_Word]) -> None:
        self.row, self.all_words, self.words, self.depth = list(prompt), words, words, 0
        self.tags: list[str] = []

    def allowed(self) -> list[int]:
        return sorted({tokens[self.depth] for tokens, _, _ in self.words})

    def take(self, token: int) -> None:
        self.row.append(token)
        self.words = [word for word in self.words if word[0][self.depth] == token]
        self.depth += 1
        tokens, tag, is_last = self.words[0]
        if all(word[1] is None for word in self.words):
            self.words = []
        elif len(tokens) == self.depth:
            self.tags.append(str(tag))
            self.words = [] if is_last else [word for word in self.all_words if word[1] not in (None, *self.tags)]
            self.depth = 0
        if len(allowed := self.allowed()) == 1:
            self.take(allowed[0])


def parse_reply(reply: str, tags: Collection[str]) -> list[str] | None:
    """The first list of tags in a free reply; empty for "none", and None if there is no such list."""
    reply = re.sub(r"(?:system|user|assistant)?<\|\w+\|>", "\n", reply)
    for number, line in enumerate(filter(str.strip, reply.lower().splitlines())):
        if re.match(r"\W*sentence\s*:", line):
            if number:  # the model has gone on to invent sentences, and what follows is about those
                return None
            continue
        listed = line.rpartition(":")[2]
        words = [word for word in re.split(r"[\s,;.`'\"#*\[\]]+|\band\b", listed) if word]
        if words and all(word in tags for word in words):
            return list(dict.fromkeys(words))
        if re.fullmatch(r"-+|none|no sdoh", " ".join(words)):
            return []
    return None
