from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from mixdet.errors import InputError
from mixdet.io.frames import read_frames
from mixdet.io.video import VideoFrame, read_video, write_video

FRAME_COUNT = 40
VARIABLE_TIMESTAMPS = [*range(20), *range(30, 230, 10)]
CODECS = {
    "h264.mp4": "libx264",
    "h264.mov": "libx264",
    "h264.mkv": "libx264",
    "h264.avi": "libx264",
    "mjpeg.avi": "mjpeg",
    "vp8.webm": "libvpx",
    "vp8.ogv": "libvpx",
    "h264.ts": "libx264",
    "mpeg2.ts": "mpeg2video",
    "h264.flv": "libx264",
    "mpeg1.mpg": "mpeg1video",
    "wmv2.wmv": "wmv2",
}
CODEC_OPTIONS = {"libx264": {"x264-params": "b-adapt=0:scenecut=0"}, "libvpx": {"cpu-used": "8"}}


def create_image(index):
    """Return noise under six stripes that encode `index` in binary."""
    image = np.random.default_rng(index).integers(0, 256, (48, 96, 3), np.uint8)
    image[:16] = np.repeat((index >> np.arange(6) & 1) * 255, 16)[:, None]
    return image


def decode_index(image):
    return int((image[8, 8::16, 1] > 128) @ (1 << np.arange(6)))


def encode_video(path, timestamps=range(FRAME_COUNT), *, audio=False, configure=None, **options):
    codec = CODECS[path.name]
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "5", **CODEC_OPTIONS.get(codec, {})})
        stream.cctx.width, stream.cctx.height, stream.cctx.bit_rate = 96, 48, 500_000
        stream.cctx.thread_count = 1
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if configure:
            configure(stream)
        if audio:
            audio_stream = container.add_stream("aac", 22050, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 22050), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 22050, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode())
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(create_image(index), "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_indices(path, stride=1):
    """Return each frame's reported index with the index that it shows, and any error message."""
    indices = []
    try:
        for frame in read_video(path, stride):
            indices.append((frame.index, decode_index(frame.image)))
    except InputError as error:
        return indices, str(error)
    return indices, None


@pytest.fixture(scope="module", params=CODECS)
def video_path(request, tmp_path_factory):
    options = {"movflags": "faststart"} if request.param.endswith(("mp4", "mov")) else {}
    return encode_video(tmp_path_factory.mktemp("video") / request.param, **options)


def test_read_frames_intact(video_path):
    frames = list(read_frames(video_path))
    assert [decode_index(frame) for frame in frames] == list(range(FRAME_COUNT))
    assert frames[0].shape == (48, 96, 3)
    np.testing.assert_array_equal(list(read_frames(video_path, 7)), frames[::7])


@pytest.mark.parametrize("kept_fraction", [0.67, 0.95])
def test_read_frames_truncated(video_path, tmp_path, kept_fraction):
    content, path = video_path.read_bytes(), tmp_path / video_path.name
    path.write_bytes(content[: int(len(content) * kept_fraction)])
    with pytest.raises(InputError, match=f"{path.name}: .*damaged"):
        list(read_frames(path))


def test_read_video_damaged_keeps_indices(video_path, tmp_path):
    content, path = bytearray(video_path.read_bytes()), tmp_path / video_path.name
    start, length = len(content) * 2 // 5, len(content) // 8
    content[start : start + length] = bytes(length)
    path.write_bytes(content)
    indices, message = read_indices(path)
    assert "damaged" in message
    assert len(indices) < FRAME_COUNT
    assert indices[-10:] == [(index, index) for index in range(30, FRAME_COUNT)]
    assert read_indices(path, 4)[0][-2:] == [(32, 32), (36, 36)]
    with pytest.raises(InputError, match=r"frame \d+ cannot be decoded"):
        list(read_frames(path))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"timestamps": VARIABLE_TIMESTAMPS}) for name in ("h264.mp4", "mjpeg.avi")),
        *((name, {"timestamps": range(500, 540)}) for name in ("h264.mkv", "h264.ts")),
        *((name, {"audio": True}) for name in ("h264.mp4", "h264.mkv", "h264.flv")),
        ("vp8.webm", {"live": "1", "timestamps": VARIABLE_TIMESTAMPS}),
        ("h264.flv", {"flvflags": "no_duration_filesize"}),
        ("h264.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_read_video_irregular_but_intact(tmp_path, name, options):
    expected = [(index, index) for index in range(FRAME_COUNT)]
    assert read_indices(encode_video(tmp_path / name, **options)) == (expected, None)


def test_read_video_concatenated_transport_streams(tmp_path):
    path = encode_video(tmp_path / "h264.ts")
    path.write_bytes(2 * path.read_bytes())
    expected = [(index, index % FRAME_COUNT) for index in range(2 * FRAME_COUNT)]
    assert read_indices(path) == (expected, None)


def test_read_video_edit_list(tmp_path):
    path = encode_video(tmp_path / "h264.mp4", range(-7, 13))
    assert read_indices(path) == ([(index, index + 7) for index in range(13)], None)


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_read_frames_display_matrix(tmp_path, quarter_turns, is_mirrored):
    def set_orientation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    (stored,) = read_frames(encode_video(tmp_path / "h264.mp4", [0]))
    (shown,) = read_frames(encode_video(tmp_path / "h264.mp4", [0], configure=set_orientation))
    np.testing.assert_array_equal(shown, np.rot90(stored, quarter_turns)[:, :: 1 - 2 * is_mirrored])


@pytest.mark.parametrize(
    ("name", "ratio", "degrees", "expected_shape"),
    [
        ("h264.ts", Fraction(4, 3), 0, (48, 128, 3)),
        ("vp8.webm", Fraction(1, 2), 0, (48, 48, 3)),
        ("h264.mp4", Fraction(2), 90, (192, 48, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:VideoStream.sample_aspect_ratio:FutureWarning")
def test_read_frames_non_square_pixels(tmp_path, name, ratio, degrees, expected_shape):
    def set_geometry(stream):
        stream.sample_aspect_ratio = stream.cctx.sample_aspect_ratio = ratio
        stream.set_display_rotation(degrees)

    path = encode_video(tmp_path / name, range(3), configure=set_geometry)
    assert next(read_frames(path)).shape == expected_shape


def test_read_frames_name_is_no_url_or_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("concat:a%d.ts").write_bytes(encode_video(Path("h264.ts"), range(3)).read_bytes())
    assert len(list(read_frames("concat:a%d.ts"))) == 3
    Path("playlist.mp4").write_text("ffconcat version 1.0\nfile h264.ts\n")
    with pytest.raises(InputError, match="not a readable video"):
        list(read_frames("playlist.mp4"))


@pytest.mark.parametrize("stride", [1, 7])
def test_write_video_variable_frame_rate(tmp_path, stride):
    frames = list(read_video(encode_video(tmp_path / "vp8.webm", VARIABLE_TIMESTAMPS), stride))
    with write_video(tmp_path / "out.mp4") as write_frame:
        for frame in frames:
            write_frame(frame)
    with av.open(tmp_path / "out.mp4") as container:
        assert container.streams.video[0].cctx.name == "h264"
        assert container.duration / 1e6 == pytest.approx(221 / 25)
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx(np.array(VARIABLE_TIMESTAMPS[::stride]) / 25)


@pytest.mark.parametrize("frame_rate", [117.143, 0.01, 5000])
def test_write_video_odd_rate_and_size(tmp_path, frame_rate):
    image = np.full((33, 47, 3), (200, 40, 90), np.uint8)
    with write_video(tmp_path / "out.mp4") as write_frame:
        for index in range(5):
            write_frame(VideoFrame(image, index, index / frame_rate, (index + 1) / frame_rate))
    *_, last_frame = read_video(tmp_path / "out.mp4")
    assert (last_frame.index, last_frame.image.shape) == (4, (34, 48, 3))
    assert last_frame.end_time == pytest.approx(5 / frame_rate, abs=1e-4)
    np.testing.assert_allclose(last_frame.image[:33, :47], image.astype(int), atol=4)
