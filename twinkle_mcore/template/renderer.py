"""Run a tokenizer's chat template, handing it each field in the form that it expects."""

import json
from functools import cached_property
from typing import Any

from twinkle_mcore.runtime.hub import first_line
from twinkle_mcore.template.chat import Chat

# Stand-ins for the text of the small chats that reveal how a template behaves.
QUESTION, ANSWER, ARGUMENT, RESULT, FOLLOW_UP = "QzQuestion", "QzAnswer", "QzArgument", "QzResult", "QzFollowUp"
TOOL_NAME, CALL_ID = "qz_tool", "QzCall123"


def say(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


CALL_MESSAGE = {
    **say("assistant", ""),
    "tool_calls": [
        {"type": "function", "id": CALL_ID, "function": {"name": TOOL_NAME, "arguments": {"key": ARGUMENT}}}
    ],
}
RESULT_MESSAGE = {**say("tool", RESULT), "tool_call_id": CALL_ID, "name": TOOL_NAME}


class Renderer:
    """Chats to text. Templates disagree on the types of contents and arguments, so the constructor tries each."""

    def __init__(self, tokenizer: Any, enable_thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._variables = {**tokenizer.special_tokens_map, "enable_thinking": enable_thinking}
        self._content_as_parts = False
        self._arguments_as_string = False
        self._empty_content: str | None = ""
        if QUESTION not in self.probe(say("user", QUESTION)):
            self._content_as_parts = True
            if QUESTION not in self.probe(say("user", QUESTION)):
                self._content_as_parts = False
                self.render(Chat([say("user", QUESTION)], []))  # Raises the template's own complaint, if it has one.
                raise ValueError("The chat template does not write the user's message.")
        self.writes_tool_calls = self._choose_call_form()

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        # This is what `apply_chat_template` runs, less its gathering of the special tokens for every chat.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            (text,), _ = render_jinja_template(
                conversations=[[self._adapt(message) for message in chat.messages]],
                tools=chat.tools or None,
                chat_template=self._tokenizer.get_chat_template(None, chat.tools or None),
                add_generation_prompt=add_generation_prompt,
                **{**self._variables, **(chat.variables or {})},
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"The chat template refuses this chat: {first_line(error)}") from None
        return text

    def probe(self, *messages: dict[str, Any], add_generation_prompt: bool = False) -> str:
        """Render a made-up chat; the text is empty if the template refuses it."""
        try:
            return self.render(Chat(list(messages), []), add_generation_prompt)
        except ValueError:
            return ""

    @cached_property
    def writes_tools(self) -> bool:
        """Whether the template shows the model a chat's tool definitions."""
        function = {"name": TOOL_NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            return TOOL_NAME in self.render(Chat([say("user", QUESTION)], [{"type": "function", "function": function}]))
        except ValueError:
            return True  # It reads them, at least.

    def _choose_call_form(self) -> bool:
        for self._arguments_as_string, self._empty_content in ((False, ""), (True, ""), (False, None), (True, None)):
            text = self.probe(say("user", QUESTION), CALL_MESSAGE)
            if ARGUMENT in text and "{'key'" not in text:  # The latter is a dict printed by Python, not as JSON.
                return True
        return False

    def _adapt(self, message: dict[str, Any]) -> dict[str, Any]:
        message = dict(message)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["content"] = message["content"] or self._empty_content
            if self._arguments_as_string:
                message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
        if self._content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]
        return message


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
