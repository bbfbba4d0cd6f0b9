"""An animation that plays in a notebook, an HTML file, a GIF or pyplot's window.

matplotlib's own HTML player fetches its buttons from the internet, and draws each whole figure several times.
"""

import io
import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from string import Template
from uuid import uuid4

from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from retroprop.files import write_atomically
from retroprop.reports.figures.canvas import pyplot_in_use, pyplot_is_inline

_MILLISECONDS_A_FRAME = 200
_LAST_FRAME_MILLISECONDS = 2000  # before a GIF starts again
_PAGE = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>\n{player}</html>\n'
_PLAYER = Template("""<div id="$id" style="max-width: ${width}px">
  <img style="width: 100%" alt="$title" src="$last">
  <div style="display: flex; gap: 0.5em; align-items: center">
    <button style="width: 5em">Play</button> <button>Back</button> <button>Step</button>
    <input type="range" aria-label="Moment" min="0" max="$most" value="$most" style="flex: 1">
  </div>
</div>
<script>
(() => {
  const frames = $frames, player = document.getElementById("$id");
  const [image, play, back, step, slider] = player.querySelectorAll("img, button, input");
  let timer = null;
  const show = (frame) => { slider.value = frame; image.src = frames[slider.value]; };  // the slider keeps it in range
  const pause = () => { clearInterval(timer); timer = null; play.textContent = "Play"; };
  const atEnd = () => slider.value === slider.max;
  play.onclick = () => {
    if (timer) return pause();
    if (atEnd()) show(0);
    play.textContent = "Pause";
    timer = setInterval(() => { show(slider.valueAsNumber + 1); if (atEnd()) pause(); }, $interval);
  };
  back.onclick = () => { pause(); show(slider.valueAsNumber - 1); };
  step.onclick = () => { pause(); show(slider.valueAsNumber + 1); };
  slider.oninput = () => { pause(); show(slider.value); };
  show(0);
})();
</script>""")


class Animation:
    """A notebook shows it with its buttons and slider, and `save` writes it. `updates` has each frame's moment."""

    def __init__(self, figure: Figure, draw: Callable[[int], None], updates: Sequence[int]) -> None:
        """`figure` holds what never moves, and `draw(update)` adds the rest to its axes."""
        self.figure, self.updates, self._draw = figure, list(updates), draw
        self._moving: list[Artist] = []
        self.show_frame(-1)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for ax in figure.axes:
            ax.set_autoscale_on(False)
        if (pyplot := pyplot_in_use()) and not pyplot_is_inline():
            pyplot.figure(figure)
            # The canvas holds a lambda strongly, so the animation plays even if the user keeps no name for it.
            self._first_draw = figure.canvas.mpl_connect("draw_event", lambda _: self._play_in_window())

    def show_frame(self, frame: int) -> Figure:
        """Turns `figure` to that frame, such as to save it as a still picture."""
        self._clear()
        fixed = set(self._artists())
        self._draw(self.updates[frame])
        self._moving = [artist for artist in self._artists() if artist not in fixed]
        return self.figure

    def save(self, path: str | Path) -> None:
        """Writes a page that needs no other file and no internet (.html), or a GIF (.gif)."""
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            content = _PAGE.format(title=escape(self.figure.get_suptitle()), player=self._repr_html_()).encode()
        elif suffix == ".gif":
            first, *rest = self._images
            durations = [_MILLISECONDS_A_FRAME] * len(rest) + [_LAST_FRAME_MILLISECONDS]
            content = _encoded(first, "gif", save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            raise ValueError(f"an animation is saved as .html or .gif, not as {str(path)!r}")
        write_atomically(path, content)

    def __len__(self) -> int:
        return len(self.updates)

    def __repr__(self) -> str:
        return f"<Animation of {len(self)} frames, from update {self.updates[0]:,} to {self.updates[-1]:,}>"

    def _repr_html_(self) -> str:
        """Where scripts may not run, the last frame stands in for the animation."""
        frames = [f"data:image/png;base64,{b64encode(_encoded(image, 'png')).decode()}" for image in self._images]
        return _PLAYER.substitute(
            id=f"animation-{uuid4().hex}",
            title=escape(self.figure.get_suptitle()),
            width=self._images[0].width,
            frames=json.dumps(frames),
            last=frames[-1],
            most=len(frames) - 1,
            interval=_MILLISECONDS_A_FRAME,
        )

    @cached_property
    def _images(self) -> list[Image.Image]:
        """What never moves is drawn once, since its ticks and labels take most of the time."""
        own_canvas, canvas, images = self.figure.canvas, FigureCanvasAgg(self.figure), []
        try:
            self._clear()
            canvas.draw()
            background = canvas.copy_from_bbox(self.figure.bbox)
            for frame in range(len(self)):
                self.show_frame(frame)
                canvas.restore_region(background)
                frames = [side for ax in self.figure.axes if ax.axison for side in ax.spines.values()]
                for artist in sorted(self._moving + frames, key=lambda artist: artist.zorder):
                    self.figure.draw_artist(artist)
                image = Image.frombuffer("RGBA", canvas.get_width_height(physical=True), canvas.buffer_rgba())
                images.append(image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE))
        finally:
            self.figure.set_canvas(own_canvas)
        return images

    def _play_in_window(self) -> None:
        canvas = self.figure.canvas
        if canvas.required_interactive_framework and not canvas.is_saving():
            canvas.mpl_disconnect(self._first_draw)
            playing = FuncAnimation(
                self.figure, lambda frame: [self.show_frame(frame)], len(self), interval=_MILLISECONDS_A_FRAME
            )
            canvas.mpl_connect("close_event", lambda _: playing)  # keeps it alive as long as the window
            canvas.draw_idle()

    def _artists(self) -> list[Artist]:
        return [artist for ax in self.figure.axes for artist in ax.get_children()]

    def _clear(self) -> None:
        while self._moving:
            self._moving.pop().remove()


def _encoded(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()
