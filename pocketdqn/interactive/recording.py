"""Streams images to a GIF or an MP4, so that memory use is independent of the episode's length."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from pocketdqn.envs.palette import Quantizer
from pocketdqn.errors import InputError, import_extra
from pocketdqn.storage.files import atomic_write
from pocketdqn.visualization.video import write_gif

# Ends every video from `write_video`, in a GIF comment extension or an MP4 `free` box. Video players ignore both.
SIGNATURE = b"written by pocketdqn watch"
GIF_TRAILER = b"!\xfe" + bytes([len(SIGNATURE)]) + SIGNATURE + b"\0;"
MP4_TRAILER = (8 + len(SIGNATURE)).to_bytes(4) + b"free" + SIGNATURE


def require_video_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"--save {path} has an unsupported extension; use .gif or .mp4.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--save {path} is not a file in an existing directory; choose another path.")
    if path.exists() and not (path.is_file() and _has_signature(path)):
        raise InputError(f"--save {path} exists and was not written by `watch`; delete it or choose another path.")


def _has_signature(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:  # it may be unreadable, or shorter than a trailer
        file.seek(-len(MP4_TRAILER), os.SEEK_END)
        return SIGNATURE in file.read()
    return False


def write_video(path: Path, images: Iterator[Image.Image], image_seconds: float) -> None:
    first_image = next(images)
    images = itertools.chain([first_image], images)
    with atomic_write(path) as file:
        if path.suffix.lower() == ".gif":
            quantize = Quantizer(first_image)
            write_gif(file, map(quantize, images), quantize.palette, image_seconds)
            file.seek(-1, os.SEEK_END)  # GIF_TRAILER replaces the final ";"
            file.write(GIF_TRAILER)
        else:
            _encode_mp4(Path(file.name), images, first_image.size, 1 / image_seconds)
            file.seek(0, os.SEEK_END)
            file.write(MP4_TRAILER)


def _encode_mp4(path: Path, images: Iterator[Image.Image], size: tuple[int, int], fps: float) -> None:
    """Raise OSError with ffmpeg's first error message if it fails. imageio's `write_frames` ignores the exit status."""
    ffmpeg = import_extra("imageio_ffmpeg", "An MP4", extra="watch", package="imageio-ffmpeg").get_ffmpeg_exe()
    input_options = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i -"
    output_options = "-f mp4 -vcodec libx264 -pix_fmt yuv420p -crf 20 -preset veryfast -movflags +faststart"
    command = [ffmpeg, *f"-y -v error -xerror {input_options} {output_options}".split(), f"file:{path}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # ffmpeg exited early, and its stderr has the cause
            process.stdin.writelines(image.tobytes() for image in images)
        errors = process.communicate()[1].decode(errors="replace").splitlines()
    if process.returncode or errors:
        raise OSError(f"ffmpeg: {errors[0] if errors else f'exit status {process.returncode}'}")
