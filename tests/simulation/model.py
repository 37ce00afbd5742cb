"""What ucm promises, in a form that is too simple to be wrong. It knows no tier and no process.

The model gives bounds, not predictions: it says what may hit, what must be gone and what may be
pinned. So it holds however the servers' threads happen to be scheduled.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

SALTS = (None, "ann", "bob")
CONVERSATIONS = 6  # of each tenant
MOST_PAGES = 16  # of a prompt
TTL_S = 7 * 86400


class Prompt(NamedTuple):
    """Prompts of one conversation are prefixes of one another."""

    salt: str | None
    conversation: int
    length: int

    @property
    def pages(self):
        """A page's number says whose it is. Its key and its bytes follow from that number."""
        first = (self.conversation * len(SALTS) + SALTS.index(self.salt)) * MOST_PAGES
        return range(first, first + self.length)


def salt_of(page):
    return SALTS[page // MOST_PAGES % len(SALTS)]


class State(Enum):
    WAITING = auto()
    DROPPED = auto()  # by an engine that has told nobody
    PROMISED = auto()
    ADMITTED = auto()
    RUNNING = auto()


@dataclass(eq=False)
class Request:
    rid: str
    server: object
    prompt: Prompt
    state: State = State.WAITING
    hit: int = 0  # the pages that it has been promised, or has claimed
    may_store: bool = True
    is_hurried: bool = False  # Its scheduler has said that it would admit it now.


class Model:
    def __init__(self):
        self.requests = []
        self.idle_s = {}  # by each page that may hit
        self.cleared, self.expired = set(), set()

    def in_state(self, *states, host=None):
        found = (request for request in self.requests if request.state in states)
        return [request for request in found if host in (None, request.server.host)]

    # What happens

    def store(self, request):
        self.use(request.prompt.pages)
        if request.may_store:
            pages = request.prompt.pages[request.hit :]
            self.idle_s |= dict.fromkeys(pages, 0)
            self.cleared.difference_update(pages)
            self.expired.difference_update(pages)

    def use(self, pages):
        self.idle_s |= {page: 0 for page in pages if page in self.idle_s}

    def clear(self, salts):
        gone = {page for page in (*self.idle_s, *self.expired) if salt_of(page) in salts}
        self.idle_s = {page: idle_s for page, idle_s in self.idle_s.items() if page not in gone}
        self.cleared |= gone
        for request in self.requests:
            request.may_store &= request.prompt.salt not in salts

    def pass_time(self, seconds):
        """At least a minute passes, after which a dropped request may hold nothing."""
        self.idle_s = {page: idle_s + seconds for page, idle_s in self.idle_s.items()}
        for request in self.in_state(State.PROMISED):  # Its claim will count as a use.
            self.use(request.prompt.pages[: request.hit])
        self.expired |= {page for page, idle_s in self.idle_s.items() if idle_s > TTL_S}
        self.idle_s = {page: s for page, s in self.idle_s.items() if page not in self.expired}
        self.requests = [each for each in self.requests if each.state is not State.DROPPED]

    def lose(self, server):
        self.requests = [request for request in self.requests if request.server is not server]

    # What follows from it

    def longest_hit(self, prompt):
        lacking = (at for at, page in enumerate(prompt.pages) if page not in self.idle_s)
        return next(lacking, prompt.length)

    def most_pinned(self, host, ram_pages):
        """Waiting requests pin half of the RAM at most. Hurried and admitted ones come on top."""
        waiting = self.in_state(State.WAITING, State.DROPPED, State.PROMISED, host=host)
        admitted = self.in_state(State.ADMITTED, host=host)
        hurried = sum(request.prompt.length for request in waiting if request.is_hurried)
        others = sum(request.prompt.length for request in waiting) - hurried
        return min(others, ram_pages // 2) + hurried + sum(request.hit for request in admitted)
