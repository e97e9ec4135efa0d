"""A chat model for tests, and the usual graph around it."""

import json
import uuid
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


class Refused(Exception):
    status_code = 400


class Scripted(BaseChatModel):
    """Each call takes 10 tokens and gives 3. Like a real server, it refuses a tool call that has no result."""

    script: Callable
    """Takes the messages, and gives or yields pieces of text and tool calls. A call is a name with its arguments."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, stop=None, run_manager=None, **options):
        called = [call["id"] for each in messages if isinstance(each, AIMessage) for call in each.tool_calls]
        if sorted(called) != sorted(each.tool_call_id for each in messages if isinstance(each, ToolMessage)):
            raise Refused("each tool call needs exactly one result")
        for index, piece in enumerate(self.script(messages)):
            if isinstance(piece, str):
                yield ChatGenerationChunk(message=AIMessageChunk(piece))
            else:
                call = {"name": piece[0], "args": json.dumps(piece[1]), "id": uuid.uuid4().hex, "index": index}
                yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))
        usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=usage))


def tool_loop(model, tools):
    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools))
    return graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")


def calling(*calls):
    """A model that makes these calls side by side, and then answers with their results."""

    def script(messages):
        results = [each.text for each in messages if isinstance(each, ToolMessage)]
        return [" | ".join(results)] if results else calls

    return Scripted(script=script)
