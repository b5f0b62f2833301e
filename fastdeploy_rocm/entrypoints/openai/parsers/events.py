"""The parts of a reply, in the order in which the model writes them."""

from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments


def joined(events: list[Event]) -> list[Event]:
    """The same reply, with neighbours of one kind as one event and no empty text."""
    result: list[Event] = []
    filled = (event for event in events if isinstance(event, CallStart) or event.text)
    # A CallStart always lies between the arguments of two calls.
    for _, group in groupby(filled, type):
        run = list(group)
        if isinstance(run[0], CallStart):
            result += run
        else:
            texts = (event.text for event in run if not isinstance(event, CallStart))
            result.append(replace(run[0], text="".join(texts)))
    return result
