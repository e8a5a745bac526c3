"""The live part of the terminal: work in progress, the input, its menu and the status bar."""

import time
from collections.abc import Callable
from typing import Protocol

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, get_common_complete_suffix
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import Dimension, HSplit, Layout, Window
from prompt_toolkit.layout.containers import AnyContainer, VerticalAlign
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar

from carl.cli.repl.screen import Screen

FRAME = 0.12
# A terminal that knows these shows the erasing and the redrawing as one frame.
HOLD, RELEASE = "\x1b[?2026h", "\x1b[?2026l"
STYLE = {
    "quiet": "ansibrightblack",
    "mark": "ansicyan bold",
    "asking": "ansiyellow bold",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "reverse bg:default fg:default",
    "completion-menu.meta.completion": "bg:default ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default fg:default",
    "scrollbar.background": "bg:default",
}


class Owner(Protocol):
    """All of these are called in the main thread."""

    def advance(self) -> bool:
        """Before each frame. Whether something moves, so that another is due soon."""

    def drawn(self) -> None: ...
    def submit(self, line: str) -> None: ...
    def interrupt(self) -> None: ...
    def leave(self) -> None: ...
    def live(self) -> str: ...
    def label(self) -> str: ...
    def placeholder(self) -> str: ...
    def bar(self) -> str: ...


class Prompt:
    def __init__(self, owner: Owner, screen: Screen, history: History, completer: Completer):
        self._owner, self._screen, self._completer = owner, screen, completer
        self.buffer = Buffer(
            completer, history=history, complete_while_typing=True, on_text_changed=self._edited
        )
        self.edited_at = 0.0
        self._frame_due = self._holding = False
        output = create_output(screen.stdout)
        # Asking where the cursor is would cost a round trip for each line that is printed.
        output.enable_cpr = False  # type: ignore[attr-defined]
        self._app: Application[None] = Application(
            self._layout(),
            Style.from_dict(STYLE),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=0.02,
            before_render=self._before_frame,
            after_render=self._after_frame,
            output=output,
        )
        screen.wake = self._app.invalidate

    def run(self) -> None:
        """Until `pause`. What was being typed is still there the next time."""
        self._frame_due = False
        self._app.run()

    def pause(self) -> None:
        if self._app.future and not self._app.is_done:
            self._app.exit()

    def offer(self, text: str) -> None:
        self.buffer.text, self.buffer.cursor_position = text, len(text)

    def _edited(self, _: object) -> None:
        self.edited_at = time.monotonic()

    def _before_frame(self, app: Application[None]) -> None:
        if not app.is_done and self._owner.advance() and not self._frame_due and app.loop:
            self._frame_due = True
            app.loop.call_later(FRAME, self._next_frame)
        if lines := self._screen.take():
            self._holding = True
            app.output.write_raw(HOLD)
            app.renderer.erase()
            app.output.write_raw(lines)

    def _after_frame(self, app: Application[None]) -> None:
        if self._holding:
            self._holding = False
            app.output.write_raw(RELEASE)
            app.output.flush()
        self._owner.drawn()

    def _next_frame(self) -> None:
        self._frame_due = False
        self._app.invalidate()

    def _live(self) -> ANSI:
        rows = self._screen.size.lines
        return ANSI("\n".join(self._owner.live().split("\n")[-max(3, rows - 6) :]))

    def _prefix(self, line: int, wrapped: int) -> StyleAndTextTuples:
        label = self._owner.label()
        style = "class:mark" if label == "> " else "class:asking"
        return [(style, "  " if line or wrapped else label)]

    def _layout(self) -> Layout:
        search = SearchToolbar(ignore_case=True)
        placeholder = ConditionalProcessor(
            AfterInput(self._owner.placeholder, "class:quiet"),
            has_focus(self.buffer) & Condition(lambda: not self.buffer.text),
        )
        typing = Window(
            BufferControl(
                self.buffer,
                [placeholder],
                search_buffer_control=search.control,
                preview_search=True,
            ),
            height=Dimension(min=1, max=10),
            get_line_prefix=self._prefix,
            wrap_lines=True,
            dont_extend_height=True,
        )
        live = Window(FormattedTextControl(self._live), wrap_lines=True, dont_extend_height=True)
        bar = _row(self._owner.bar)
        rows: list[AnyContainer] = [live, _rule(), typing, search, CompletionsMenu(8), _rule(), bar]
        return Layout(HSplit(rows, align=VerticalAlign.TOP), typing)

    def _keys(self) -> KeyBindings:
        keys, buffer, typing = KeyBindings(), self.buffer, has_focus(self.buffer)

        @keys.add("enter", filter=typing)
        def _enter(event: KeyPressEvent) -> None:
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
                return
            line = buffer.text
            buffer.reset()
            self._owner.submit(line.strip())

        @keys.add("tab", filter=typing)
        def _tab(event: KeyPressEvent) -> None:
            if buffer.complete_state and buffer.complete_state.current_completion:
                buffer.complete_next()
                return
            asked = CompleteEvent(completion_requested=True)
            found = [*self._completer.get_completions(buffer.document, asked)]
            buffer.cancel_completion()
            if common := get_common_complete_suffix(buffer.document, found):
                buffer.insert_text(common)
            else:
                buffer.start_completion(select_first=True, complete_event=asked)

        keys.add("escape", "enter", filter=typing)(lambda event: buffer.insert_text("\n"))
        keys.add("c-c", filter=typing)(lambda event: self._owner.interrupt())
        keys.add(Keys.SIGINT)(lambda event: self._owner.interrupt())
        empty = Condition(lambda: not buffer.text)
        keys.add("c-d", filter=typing & empty)(lambda event: self._owner.leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        return keys


def _rule() -> Window:
    return Window(char="─", height=1, style="class:quiet")


def _row(text: Callable[[], str]) -> Window:
    return Window(FormattedTextControl(text), height=1, style="class:quiet")
