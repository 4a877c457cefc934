"""Learns which tokens end a turn, from how a template closes made-up replies and tool calls."""

from dataclasses import dataclass

from bridge.data.chat.locating import THINK_TAGS, shared_prefix
from bridge.data.chat.template import ChatTemplate, probe_call
from bridge.data.literal import any_of
from bridge.data.messages import Message

# Plain words, which survive any quoting.
_FROM = "probefrom"
_TO = "probeto"

_USER = {"role": "user", "content": "x"}
_REPLY = {"role": "assistant", "content": _FROM}
_CALL = {"role": "assistant", "content": "", "tool_calls": [probe_call(1, _FROM)]}
_RESULT = {"role": "tool", "content": "x", "name": "probe", "tool_call_id": probe_call(1, "")["id"]}
_TURNS_IN_PIECES = (
    _REPLY | {"reasoning_content": _FROM, "content": _TO},
    _CALL | {"reasoning_content": _FROM, "tool_calls": [probe_call(1, _TO)]},
    _CALL | {"tool_calls": [probe_call(1, _FROM), probe_call(2, _TO)]},
)


@dataclass(frozen=True)
class _Closing:
    """What a template writes after a turn's last words."""

    last: str
    """When the turn ends the chat."""
    followed: str
    """Up to the words of the next message."""


class Stops:
    """The tokens that end a turn under a template, as `tokens` and as a `pattern`.

    Most templates close a turn with a token. Some, such as GLM's, let the next role's token do it.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._eos = template.variables.get("eos_token")
        self.prompt_ending = self._between(_USER | {"content": _FROM}, add_generation_prompt=True)
        """All that follows a user's words in a prompt."""
        self._user_closing = self._between(_USER | {"content": _FROM})
        self.within_turn = {token for turn in _TURNS_IN_PIECES for token in self._tokens_within(turn)}
        """Tokens that the model writes and goes on, such as the one between its reasoning and its reply."""

        reply = self._closing(_REPLY, _USER)
        call = self._closing(_CALL, _RESULT)
        self.tokens = self._stops_in(reply, passed_over=set())
        self.within_turn -= self.tokens
        self.tokens |= self._stops_in(call, passed_over=self.within_turn)
        self.pattern = any_of(self.tokens)
        self.between_reply_and_user = reply.followed
        self.before_stop = self.pattern.split(reply.last)[0]
        """What closes a reply's words ahead of the stop token, such as Cohere's `<|END_RESPONSE|>`."""
        self._missing_after_reply = self._missing_stop(reply)
        self._missing_after_call = self._missing_stop(call)

    @property
    def reply_header(self) -> str:
        """What the generation prompt adds to a chat, short of opening the reasoning."""
        added = self.prompt_ending[shared_prefix(self.prompt_ending, self._user_closing) :]
        return added.partition(THINK_TAGS[0])[0]

    @property
    def turn_tokens(self) -> set[str]:
        """The tokens with which a message's text could forge a turn."""
        exchange = self._template.try_render(self._template.accepted_probe([_USER, _REPLY, _USER])) or ""
        return {*self._tokens(exchange), *self.tokens} - set(THINK_TAGS)

    def missing_after(self, message: Message) -> str:
        """What must follow a chat that ends with this reply, for it to end with a stop token."""
        return self._missing_after_call if "tool_calls" in message else self._missing_after_reply

    def _tokens(self, text: str) -> list[str]:
        return self._template.added_token.findall(text)

    def _between(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """What the template writes from `_FROM` to `_TO`, or to the end, in a chat of these messages."""
        probe = self._template.accepted_probe(list(messages))
        text = self._template.try_render(probe, add_generation_prompt) or ""
        return text.partition(_FROM)[2].partition(_TO)[0]

    def _tokens_within(self, turn: Message) -> list[str]:
        """The tokens between two pieces of one turn. Empty for a template that leaves a piece out."""
        text = self._template.try_render(self._template.accepted_probe([_USER, turn])) or ""
        between, found, _ = text.partition(_FROM)[2].partition(_TO)
        return self._tokens(between) if found else []

    def _closing(self, turn: Message, following: Message) -> _Closing:
        last = self._between(_USER, turn)
        followed = self._between(_USER, turn, following | {"content": _TO})
        return _Closing(last, followed)

    def _stops_in(self, closing: _Closing, passed_over: set[str]) -> set[str]:
        """The stop tokens in what closes a turn. The model writes those that are `passed_over`, and goes on."""
        last = [token for token in self._tokens(closing.last) if token not in passed_over]
        followed = [token for token in self._tokens(closing.followed) if token not in passed_over]
        if self._always_prompts(closing):
            last = last[:1]
        in_both = last[: shared_prefix(last, followed)]
        if in_both:
            return {self._final(in_both)}
        # The last turn ends with another token than earlier ones, or with none.
        stops = set()
        if followed and followed[0] not in self.within_turn:
            stops.add(followed[0])
        if last:
            stops.add(self._final(last))
        return stops

    def _always_prompts(self, closing: _Closing) -> bool:
        """Some templates open a new reply at the end of every chat."""
        header = self._tokens(self.prompt_ending)[-1:]
        return self._user_closing == self.prompt_ending and self._tokens(closing.last)[-1:] == header

    def _final(self, tokens: list[str]) -> str:
        """The one of several closing tokens that stops generation."""
        return self._eos if self._eos in tokens else tokens[-1]

    def _missing_stop(self, closing: _Closing) -> str:
        """The text up to the stop token, for a template that writes it only once another message follows."""
        stop = self.pattern.search(closing.followed)
        if stop is None or self.pattern.search(closing.last):
            return ""
        written = min(shared_prefix(closing.last, closing.followed), stop.start())
        return closing.followed[written : stop.end()]
