import io
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
from PIL import Image, ImageOps

from bridge.data import media
from bridge.data.rows import BadRowError
from harness.media import write_sound

FAULTS = Path(__file__).with_name("faults") / "media"


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def recording(kind, rate=22050, channels=1, seconds=0.5, **options):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)
    soundfile.write(file := io.BytesIO(), np.tile(tone[:, None], channels), rate, format=kind, **options)
    return file.getvalue()


def clip(kind="mp4", codec="libx264", frames=12, rotation=0, mirrored=False, **options):
    """Frame n is grey 20 n, with a white band on the left and a red corner at the top right."""
    with av.open(file := io.BytesIO(), "w", format=kind, options=options) as video:
        stream = video.add_stream(codec, rate=8, width=48, height=32, pix_fmt="yuv420p")
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number in range(frames):
            pixels = np.full((32, 48, 3), 20 * number, np.uint8)
            pixels[:, :8] = 255
            pixels[:4, -4:] = 255, 0, 0
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGB", (8, 6), (200, 40, 10)), "WEBP", (200, 40, 10)),
        (Image.new("L", (8, 6), 90), "JPEG", (90, 90, 90)),
        (Image.new("CMYK", (8, 6), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 6), (0, 0, 200, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 6), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("I;16", (8, 6), 257 * 100), "PNG", (100, 100, 100)),
    ],
)
def test_every_mode_becomes_its_colour_in_rgb(image, kind, colour):
    pixels = np.asarray(media.read_image(encoded(image, kind)))
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - np.array(colour)).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_taken_sideways_is_upright(kind):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # to be turned clockwise
    stored = encoded(image, kind, exif=exif)
    upright = media.read_image(stored)
    assert media.image_size(stored) == upright.size == (16, 32)
    assert upright.getpixel((8, 4))[0] > 240 > 15 > upright.getpixel((8, 28))[0]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    png = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(BadRowError, match="limit"):
        media.read_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("WAV", 8000, 1), ("FLAC", 44100, 6), ("MP3", 48000, 2), ("OGG", 22050, 2)]
)
def test_sound_keeps_its_pitch_length_and_level(kind, rate, channels):
    stored = recording(kind, rate, channels)
    wave = media.read_audio(stored, 16000)
    assert len(wave) == media.probe_audio(stored).samples_at(16000) == 8000
    assert np.abs(np.fft.rfft(wave)).argmax() * 2 == 440
    assert wave.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)


@pytest.mark.parametrize("loud_first", [True, False])
def test_an_mp3_that_does_not_state_its_length_is_read_whole(loud_first):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 44100).astype(np.float32)
    parts = [noise, 0 * noise, 0 * noise]
    with av.open(file := io.BytesIO(), "w", format="mp3", options={"write_xing": "0"}) as sound:
        stream = sound.add_stream("libmp3lame", rate=44100, layout="mono", options={"abr": "1"})
        frame = av.AudioFrame.from_ndarray(np.concatenate(parts[:: 1 if loud_first else -1])[None], "fltp", "mono")
        frame.sample_rate = 44100
        sound.mux([*stream.encode(frame), *stream.encode()])
    wave = media.read_audio(file.getvalue(), 16000)
    assert len(wave) == media.probe_audio(file.getvalue()).samples_at(16000) == pytest.approx(48000, abs=1500)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_frames_come_by_number(kind, codec):
    stored = clip(kind, codec)
    info = media.probe_video(stored)
    assert (info.width, info.height, info.frames, info.fps, info.seconds) == (48, 32, 12, 8, 1.5)
    frames = media.read_frames(stored, [7, 0, 7, 11], (24, 16))
    assert frames.shape == (4, 16, 24, 3)
    assert frames[:, 8, 16, 0] == pytest.approx([140, 0, 140, 220], abs=5)
    with pytest.raises(BadRowError, match="ends before frame 12"):
        media.read_frames(stored, [12])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_video_filmed_sideways_or_mirrored_is_read_as_shown(rotation, mirrored):
    (plain,) = media.read_frames(clip(), [0])
    expected = Image.fromarray(plain).rotate(rotation, expand=True)
    if mirrored:
        expected = ImageOps.mirror(expected)
    stored = clip(rotation=rotation, mirrored=mirrored)
    info = media.probe_video(stored)
    assert (info.width, info.height) == expected.size
    assert np.array_equal(media.read_frames(stored, [0])[0], expected)


@pytest.mark.parametrize(
    ("read", "whole"),
    [
        (media.read_image, lambda: encoded(Image.effect_noise((64, 64), 50), "JPEG")),
        (media.read_image, lambda: encoded(Image.effect_noise((64, 64), 50), "PNG")),
        *((lambda s: media.read_audio(s, 16000), lambda k=k: recording(k, seconds=4)) for k in ("WAV", "FLAC", "MP3")),
        (media.probe_video, clip),
        (media.probe_video, lambda: clip("webm", "libvpx-vp9")),
    ],
)
def test_missing_empty_and_cut_files_are_named(read, whole, tmp_path):
    path, content = tmp_path / "file", whole()
    with pytest.raises(BadRowError, match=r"file\) that does not exist"):
        read(path)
    for damaged in (b"", b"not media at all", content[: len(content) * 3 // 4]):
        path.write_bytes(damaged)
        with pytest.raises(BadRowError, match=r"file\) that"):
            read(path)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(clip())
    with pytest.raises(BadRowError, match="cannot be decoded"):
        media.probe_video(b"ffconcat version 1.0\nfile other.mp4\n")


def test_limits_on_length_and_decoded_size(monkeypatch):
    with pytest.raises(BadRowError, match="limits are 7,200 s"):
        media.probe_audio(recording("WAV", rate=1, seconds=8000))
    with pytest.raises(BadRowError, match="would decode to"):
        media.read_frames(clip(), [0] * 1_000_000)
    monkeypatch.setattr(media, "MAX_VIDEO_FRAMES", 11)
    with pytest.raises(BadRowError, match="limit of 11 frames"):
        media.probe_video(clip())


def test_a_heic_photo_is_upright_and_a_burst_gives_its_main_shot():
    image, exif = Image.new("RGB", (128, 64)), Image.Exif()
    image.paste("white", (0, 0, 64, 64))
    exif[0x0112] = 6
    burst = pillow_heif.from_pillow(Image.new("RGB", (64, 64), "red"))
    burst.add_from_pillow(image).info["exif"] = exif.tobytes()
    burst.save(file := io.BytesIO(), primary_index=1)
    upright = media.read_image(file.getvalue())
    assert media.image_size(file.getvalue()) == upright.size == (64, 128)
    assert upright.getpixel((32, 16))[0] > 240 > 15 > upright.getpixel((32, 112))[0]


def test_an_image_shrinks_to_the_pixels_asked_for():
    picture = media.read_image(encoded(Image.new("RGBA", (400, 100), (0, 0, 200, 0)), "PNG"), most_pixels=10_000)
    assert (picture.size, picture.getpixel((9, 9))) == ((200, 50), (255, 255, 255))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_every_kind_of_sample_equals_libsndfile(subtype):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, (3000, 9))
    soundfile.write(file := io.BytesIO(), noise, 8000, subtype, format="WAV")
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0].mean(1)
    np.testing.assert_allclose(media.read_audio(file.getvalue(), 8000), expected, atol=1e-7)


@pytest.mark.parametrize("seconds", [0.5, 2.72])
@pytest.mark.parametrize("kind", ["OGG", "MP3", "FLAC"])
def test_compressed_sound_equals_libsndfile(kind, seconds):
    stored = recording(kind, seconds=seconds)
    np.testing.assert_allclose(media.read_audio(stored, 22050), soundfile.read(io.BytesIO(stored))[0], atol=1e-4)


def test_a_wav_file_written_to_a_pipe_is_read_whole():
    whole = recording("WAV")
    streamed = whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:]
    assert np.array_equal(media.read_audio(streamed, 16000), media.read_audio(whole, 16000))


@pytest.mark.parametrize("name", ["a.m4a", "a.webm", "a.opus", "a.mp3", "a.flac", "film.mp4"])
def test_an_excerpt_is_that_part_of_the_whole_recording(tmp_path, name):
    time = np.arange(34 * 16000) / 16000
    write_sound(
        file := tmp_path / name, 0.5 * np.sin(2 * np.pi * (40 + time) * time), frames=4 * name.startswith("film")
    )
    whole = media.read_audio(file, 16000)
    assert len(whole) == pytest.approx(len(time), abs=1024)
    delay = len(whole) - len(time) if name == "a.mp3" else 0  # the encoder's, which this file does not state
    assert np.corrcoef(whole[delay : delay + len(time)], np.sin(2 * np.pi * (40 + time) * time))[0, 1] > 0.95
    for start in (2, 32):  # the second is reached by seeking
        part = media.read_audio(file, 16000, media.Excerpt(start, start + 1))
        around = whole[start * 16000 - 1000 : (start + 1) * 16000 + 1000]
        lag = np.correlate(around, part).argmax() - 1000
        assert len(part) == 16000
        assert abs(lag) <= (16 if name == "a.webm" and start > 30 else 0)  # WebM's clock counts milliseconds
    assert len(media.read_audio(file, 16000, media.Excerpt(0, 33.97))) == len(whole)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    if name != "a.opus":  # Ogg states no length
        with pytest.raises(BadRowError, match=name):
            media.probe_audio(file)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("matroska", "mpeg4")])
def test_late_frames_are_the_same_by_seeking(kind, codec):
    with av.open(file := io.BytesIO(), "w", format=kind) as video:
        stream = video.add_stream(codec, rate=30, width=32, height=32, options={"g": "40", "bf": "2"})
        for number in range(300):
            pixels = np.zeros((32, 32, 3), np.uint8)
            pixels[number // 32, number % 32] = 255
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    whole = media.read_frames(file.getvalue(), range(300))
    for first in range(274, 286):
        assert np.array_equal(media.read_frames(file.getvalue(), [first, 299]), whole[[first, 299]])


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_video_is_tone_mapped(transfer, grey, white):
    """The signals of a grey card and of white are BT.2408's. In SDR, the grey card is at 0.13 ** (1 / 2.4)."""
    signal = np.repeat([0, grey, white, 1], 16)[None, :, None] * np.ones((32, 1, 3))
    with av.open(file := io.BytesIO(), "w", format="matroska") as video:
        stream = video.add_stream("ffv1", rate=1, width=64, height=32, pix_fmt="yuv444p10le")
        stream.codec_context.color_trc = transfer
        frame = av.VideoFrame.from_ndarray((65535 * signal).astype(np.uint16), "rgb48le")
        video.mux([*stream.encode(frame), *stream.encode()])
    shown = media.read_frames(file.getvalue(), [0])[0, 16, 8::16, 1].tolist()
    assert shown == pytest.approx([0, 109, 241, 254], abs=3)


def test_a_phones_hdr_video_is_not_washed_out():
    with av.open(FAULTS / "hdr.mov") as video:
        raw = next(video.decode(video=0)).to_ndarray(format="rgb24")
    (shown,) = media.read_frames(FAULTS / "hdr.mov", [0])
    assert np.ptp(shown, axis=-1).mean() > 1.2 * np.ptp(raw, axis=-1).mean()


def noise(width=400, height=300):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "GIF"])
def test_a_header_gives_the_size_of_the_decoded_image_and_shows_a_file_cut_short(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(noise(120, 90), kind, exif=exif)
    assert media.probe_image(content) == media.read_image(content).size
    with pytest.raises(BadRowError, match="cannot be decoded"):
        media.probe_image(content[: len(content) * 3 // 4])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_pixels_of_a_whole_photograph_are_not_decoded_for_its_size(kind, monkeypatch):
    content = encoded(noise(), kind)
    monkeypatch.setattr(Image, "_getdecoder", None)
    assert media.probe_image(content) == (400, 300)


def test_a_png_that_gives_its_orientation_after_its_pixels_is_turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    body = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    content = encoded(noise(), "PNG")
    content = content[:-12] + chunk + content[-12:]
    assert media.probe_image(content) == media.read_image(content).size == (300, 400)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF"])
def test_an_edit_in_the_middle_of_a_picture_changes_its_digest(kind, tmp_path):
    edited = noise()
    edited.paste("black", (190, 140, 210, 160))
    (tmp_path / "picture").write_bytes(encoded(noise(), kind))
    assert media.picture_digest(tmp_path / "picture") == media.picture_digest(encoded(noise(), kind))
    assert media.picture_digest(tmp_path / "picture") != media.picture_digest(encoded(edited, kind))
