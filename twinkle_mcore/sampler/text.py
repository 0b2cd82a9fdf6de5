"""A completion's text while its tokens arrive."""

from collections.abc import Sequence

from twinkle_mcore.template import Template

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a part of a character's bytes decodes to


class GrowingText:
    """Decodes only the newest tokens, after a few earlier ones because their spacing may depend on those."""

    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        self._template, self._stops = template, stops
        self._longest_stop = max(map(len, stops), default=1)
        self._context_start = self._settled_tokens = self._settled_length = 0
        self.text, self.stopped = "", False

    def read(self, tokens: Sequence[int], final: bool) -> None:
        """Catch up with `tokens`. The text ends before the first stop string."""
        if self.stopped or len(tokens) == self._settled_tokens:
            return
        context = self._decode(tokens[self._context_start : self._settled_tokens])
        piece = self._decode(tokens[self._context_start :])[len(context) :]
        whole = piece if final else piece.rstrip(_UNFINISHED)
        search_from = max(0, self._settled_length - self._longest_stop + 1)
        self.text = self.text[: self._settled_length] + whole
        if piece and whole == piece:
            self._context_start, self._settled_tokens = self._settled_tokens, len(tokens)
            self._settled_length = len(self.text)
        if found := [place for stop in self._stops if (place := self.text.find(stop, search_from)) >= 0]:
            self.text, self.stopped = self.text[: min(found)], True

    def certain(self) -> str:
        """The text without an ending that could become a stop string."""
        for place in range(max(0, len(self.text) - self._longest_stop + 1), len(self.text)):
            if any(stop.startswith(self.text[place:]) for stop in self._stops):
                return self.text[:place]
        return self.text

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._template.decode(tokens, skip_special_tokens=True)
