"""Audio in `decode`: rates, channels, segments, the formats that need FFmpeg, and batches."""

import io
import sys
from contextlib import suppress
from functools import cache

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from helpers import flat
from shardpipes.media.segments import Segment

SECONDS = 6
# For libsndfile: the rate, the channels, the format and the subtype.
SOUNDS = {
    "WAV": (44_100, 2, "WAV", "PCM_16"),
    "GSM": (8000, 1, "WAV", "GSM610"),  # libsndfile can't seek in it
    "FLAC": (22_050, 3, "FLAC", "PCM_24"),
    "MP3": (16_000, 2, "MP3", None),
    "Vorbis": (16_000, 1, "OGG", "VORBIS"),
    "Opus": (16_000, 1, "OGG", "OPUS"),
}
# For FFmpeg: the rate, the channels, the container, the codec and its options.
NO_NOISE = {"aac_pns": "0", "aac_coder": "fast"}  # A decoder draws AAC's substituted noise anew.
STREAMS = {
    "M4A": (22_050, 2, "ipod", "aac", NO_NOISE),
    "ALAC": (16_000, 2, "ipod", "alac", {}),
    "ADTS": (16_000, 1, "adts", "aac", NO_NOISE),
    "MKA": (22_050, 1, "matroska", "aac", NO_NOISE),
    "TS": (16_000, 1, "mpegts", "aac", NO_NOISE),
    "Ogg FLAC": (8000, 1, "ogg", "flac", {}),
    "WebM": (48_000, 1, "webm", "libopus", {"compression_level": "0"}),
}


def signal(rate, channels, seconds=SECONDS):
    """A rising tone with noise, so that no stretch is like another."""
    times = np.arange(rate * seconds)[:, None] / rate
    noise = np.random.default_rng(0).uniform(-0.1, 0.1, (len(times), channels))
    return (0.4 * np.sin(2 * np.pi * (200 + 20 * times) * times) + noise).astype(np.float32)


@cache
def file_of(kind, seconds=SECONDS):
    rate, channels, format, codec, *options = (SOUNDS | STREAMS)[kind]
    out, frames = io.BytesIO(), signal(rate, channels, seconds)
    if kind in SOUNDS:
        with soundfile.SoundFile(out, "w", rate, channels, codec, format=format) as sound:
            for second in np.split(frames, seconds):
                sound.write(second)
        return out.getvalue()
    layout = ["mono", "stereo"][channels - 1]
    with av.open(out, "w", format) as container:
        stream = container.add_stream(codec, rate, *options, layout=layout)
        block = av.AudioFrame.from_ndarray(frames.reshape(1, -1), "flt", layout)
        block.sample_rate, block.pts = rate, 0
        container.mux([*stream.encode(block), *stream.encode()])
    return out.getvalue()


def decoded(value, **options):
    [row] = sp.source([{"x": value}]).decode(audio="x", **options)
    return row["x"]


@cache
def whole(kind, seconds=SECONDS, **options):
    return decoded(file_of(kind, seconds), **options)


def assert_is_a_stretch(kind, offset, duration, seconds=SECONDS, file=None, **options):
    right, rate = whole(kind, seconds, **options)
    right = right[:, round(offset * rate) :][:, : duration and round(duration * rate)]
    value = {**(file or {"bytes": file_of(kind, seconds)}), "offset": offset, "duration": duration}
    waveform, _ = decoded(value, **options)
    assert waveform.is_contiguous()
    is_opus = kind in ("Opus", "WebM")  # Its decoder keeps a trace of all that came before.
    torch.testing.assert_close(waveform, right, rtol=0, atol=1e-2 if is_opus else 1e-5)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3"])
def test_the_channels_are_averaged_and_resampled_by_soxr(kind):
    frames, rate = soundfile.read(io.BytesIO(file_of(kind)), dtype="float32")
    for options, right in [
        ({}, frames),
        ({"mono": True}, frames.mean(1, keepdims=True)),
        ({"sample_rate": 24_000}, soxr.resample(frames, rate, 24_000)),
        ({"sample_rate": 8000, "mono": True}, soxr.resample(frames.mean(1), rate, 8000)[:, None]),
    ]:
        waveform, new_rate = whole(kind, **options)
        assert new_rate == options.get("sample_rate", rate)
        torch.testing.assert_close(waveform, torch.from_numpy(right.T), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", STREAMS)
def test_ffmpeg_reads_what_libsndfile_does_not(kind):
    waveform, rate = whole(kind)
    right = signal(*STREAMS[kind][:2]).T
    assert (rate, len(waveform), waveform.dtype) == (*STREAMS[kind][:2], torch.float32)
    delay = 1024 if kind in ("ADTS", "TS") else 0  # Their headers don't state it.
    assert np.abs(waveform.numpy()[:, delay:][:, : right.shape[1]] - right).mean() < 0.06


@pytest.mark.parametrize("kind", [*SOUNDS, *STREAMS])
@settings(max_examples=10)
@given(
    offset=st.floats(0, SECONDS - 0.01) | st.floats(3, 5),
    share=st.none() | st.floats(0.02, 1),
    rate=st.sampled_from([None, 16_000, 11_027]),
)
def test_a_segment_is_a_stretch_of_the_whole(kind, offset, share, rate):
    duration = share and share * (SECONDS - offset)
    assert_is_a_stretch(kind, offset, duration, sample_rate=rate, mono=rate == 16_000)


def test_opus_in_webm_starts_on_time_if_the_container_understates_its_delay():
    right, wrong = (b"\x56\xaa\x83" + delay.to_bytes(3) for delay in (6_500_000, 2_166_667))
    assert file_of("WebM").count(right) == 1
    data = file_of("WebM").replace(right, wrong)
    assert whole("WebM")[0].shape == (1, SECONDS * 48_000)
    assert torch.equal(decoded(data)[0], whole("WebM")[0])
    assert_is_a_stretch("WebM", 4, 1, file={"bytes": data})


def test_an_m4a_has_exactly_the_frames_that_were_encoded():
    assert whole("M4A")[0].shape == (2, SECONDS * 22_050)
    assert_is_a_stretch("M4A", 5, 1.01)


@pytest.mark.parametrize(
    "span", [{"offset": 2, "duration": 1.5}, {"offset": 0.0, "duration": 1.5}, {"offset": 2}]
)
def test_an_offset_beside_the_field_raises_and_both_remedies_work(span, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(file_of("WAV"))

    def seconds(value):
        [row] = sp.source([{"audio_filepath": value, **span}]).decode(audio="audio_filepath")
        return row["audio_filepath"][0].shape[1] / 44_100

    for value in (str(path), [path], {"bytes": file_of("WAV"), "path": None}):
        with pytest.raises(sp.DataError, match=r"'offset' .* beside it.*segment.*whole file"):
            seconds(value)
    assert seconds({"path": path, **span}) == span.get("duration", 4)
    assert seconds({"path": path, "offset": 0}) == SECONDS


@pytest.mark.parametrize(
    "beside",
    [
        {"offset": 2, "duration": 5.9},
        {"offset": 2000, "duration": 6000},
        {"offset": 100},
        {"offset": 0},
        {"offset": None, "duration": 1},
        {"offset": "left"},
    ],
)
def test_an_offset_beside_a_clip_that_is_cut_already_is_no_mistake(beside):
    [row] = sp.source([{"x": file_of("WAV"), **beside}]).decode(audio="x")
    assert torch.equal(row["x"][0], whole("WAV")[0])


def test_an_offset_beside_a_video_raises():
    with pytest.raises(sp.DataError, match="'offset' 2 beside it"):
        list(sp.source([{"x": b"", "offset": 2, "duration": 1}]).decode(video="x"))


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("options", [{}, {"image_size": 2, "crop": "random"}])
def test_skipping_does_not_cover_an_offset_beside_the_field(in_batches, options):
    good = {"x": file_of("WAV"), "pgm": b"P5 2 2 255 " + bytes(4)}
    rows = sp.source([good, good | {"offset": 2, "duration": 1}])
    rows = rows.batch(2) if in_batches else rows
    with pytest.raises(sp.DataError, match="'offset' 2 beside it"):
        list(rows.decode(audio="x", on_error="skip", **options))


def test_a_segment_of_a_loaded_audio_column(tmp_path):
    (tmp_path / "a.wav").write_bytes(file_of("WAV"))
    rows = sp.datasets.load(tmp_path, split="train")
    [row] = rows.map(lambda row: {"audio": {**row["audio"], "offset": 4, "duration": 2}}).decode()
    assert torch.equal(row["audio"][0], whole("WAV")[0][:, 4 * 44_100 :])


def test_a_segment_in_the_last_page_of_vorbis_is_exact():
    for offset in (20, 39.2, 39.6, 39.9):
        assert_is_a_stretch("Vorbis", offset, 0.1, seconds=40)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "ALAC"])
def test_a_segment_reads_little_of_its_file(kind, tmp_path, monkeypatch):
    sizes = []

    class Counted(io.FileIO):
        """A file that notes how much is read from it."""

        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    (path := tmp_path / "long.raw").write_bytes(data := file_of(kind, 40))
    whole(kind, 40)
    monkeypatch.setattr(Segment, "open", lambda segment: Counted(segment.file))
    monkeypatch.delattr(Segment, "read")
    assert_is_a_stretch(kind, 30, 1, 40, {"path": path})
    assert 0 < sum(sizes) < len(data) / 4


@pytest.mark.parametrize("kind", ["WAV", "MP3", "Opus", "ALAC"])
@pytest.mark.parametrize("rate", [None, 8000])
def test_only_rounding_may_take_a_segment_past_the_end(kind, rate):
    assert_is_a_stretch(kind, 4.55, 1.5, sample_rate=rate)
    for span in ({"duration": 7}, {"offset": 4, "duration": 6}, {"offset": 6}, {"offset": 4e30}):
        with pytest.raises(sp.DataError, match=r"ends at 6\.000 s.*in seconds"):
            decoded({"bytes": file_of(kind), **span}, sample_rate=rate)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ({"offset": -1}, "'offset' must be a finite number of seconds of at least 0"),
        ({"offset": float("nan")}, "'offset' must be a finite number"),
        ({"duration": float("nan")}, "'duration' must be a finite number"),
        ({"duration": 0}, "'duration' must be .* above 0"),
        ({"duration": 1e-9}, "shorter than one frame"),
        ({"offset": "1.5"}, "must be a number of seconds, not '1.5'"),
    ],
)
def test_a_bad_span_is_named(span, message):
    with pytest.raises(sp.DataError, match=message):
        decoded({"bytes": file_of("WAV"), **span})


@pytest.mark.parametrize("kind", [*SOUNDS, *STREAMS])
def test_a_cut_file_is_refused_with_a_segment_too(kind, tmp_path):
    (path := tmp_path / "cut").write_bytes(file_of(kind)[: len(file_of(kind)) // 2 + 1])
    for span in ({}, {"offset": 2, "duration": 3}, {"offset": 5}):
        with pytest.raises(sp.DataError, match=r"cut\) can't be decoded"):
            decoded({"path": path, **span})


@pytest.mark.parametrize("kind", ["FLAC", "Vorbis", "Opus"])
def test_a_segment_of_a_damaged_file_with_checksums_is_refused_or_right(kind, tmp_path):
    data, path = file_of(kind), tmp_path / "damaged"
    for at in range(100, len(data), len(data) // 12):
        path.write_bytes(data[:at] + bytes(50) + data[at + 50 :])
        with suppress(sp.DataError):
            assert_is_a_stretch(kind, 3, 2, file={"path": path})


def test_a_transport_stream_that_lost_packets_is_refused():
    data = file_of("TS")
    with pytest.raises(sp.DataError, match="damaged"):
        decoded(data[: 100 * 188] + data[150 * 188 :])


def test_a_segment_of_a_wav_file_that_states_no_length(tmp_path):
    (path := tmp_path / "piped.wav").write_bytes(
        file_of("WAV")[:40] + bytes(4) + file_of("WAV")[44:]
    )
    assert_is_a_stretch("WAV", 5, 1, file={"path": path})


def test_without_pyav_an_unknown_format_is_a_data_error_that_names_the_extra(monkeypatch):
    data = file_of("M4A")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(sp.DataError, match=r"M4A.*shardpipes\[audio\]"):
        decoded(data)


def test_options_that_are_wrong_or_in_vain_raise():
    with pytest.raises(ValueError, match="sample_rate must be"):
        sp.source([]).decode(sample_rate=0)
    with pytest.raises(TypeError, match="mono must be True or False"):
        sp.source([]).decode(mono="left")
    with pytest.raises(sp.DataError, match="sample_rate=16 is not within a factor of 100"):
        whole("WAV", sample_rate=16)
    with pytest.raises(sp.DataError, match=r"decode\(audio='mp3', mono="):
        list(sp.source([{"mp3": file_of("MP3"), "txt": b"a"}]).decode(mono=True))
    clip, text = sp.source([{"wav": file_of("WAV")}, {"txt": b"a"}]).decode(sample_rate=8000)
    assert (clip["wav"][0].shape, clip["wav"][1], text) == ((2, 48_000), 8000, {"txt": "a"})


def batches_of(files):
    rows = [
        {"id": n, "audio": {"bytes": file, "duration": 0.1 + n % 3 / 10}}
        for n, file in enumerate(files)
    ]
    return sp.source(rows).shuffle().sharding_filter(), [row["audio"]["duration"] for row in rows]


def test_decode_gives_the_same_before_and_after_batch_by():
    rows, seconds = batches_of([file_of("WAV"), file_of("M4A")] * 6)
    options = {"audio": "audio", "sample_rate": 8000, "mono": True}
    before = rows.decode(**options).batch_by(seconds, 0.7).collate(sp.pad_collate)
    after = rows.batch_by(seconds, 0.7).decode(**options).collate(sp.pad_collate)
    loader = sp.DataLoader(after, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    right = list(sp.DataLoader(before, batch_size=None))
    assert len(loader) == len(right)
    torch.testing.assert_close(list(loader), right)


@pytest.mark.filterwarnings("ignore:.*skipped a sample")
def test_skipping_after_batch_by_leaves_out_only_the_bad_samples_and_resumes():
    rows, seconds = batches_of(
        [b"junk" if n % 3 == 0 or n == 4 else file_of("WAV") for n in range(12)]
    )
    batches = rows.batch_by(seconds, 0.7)
    with pytest.raises(sp.DataError, match="the field 'audio' can't be decoded"):
        list(batches.decode(audio="audio"))
    pipe = batches.decode(audio="audio", on_error="skip").map(lambda rows: [r["id"] for r in rows])
    with pytest.warns(UserWarning, match="skipped a sample") as caught:
        ids = list(sp.DataLoader(pipe, batch_size=None))
    assert all(ids)
    assert (sorted(flat(ids)), len(caught)) == ([1, 2, 5, 7, 8, 10, 11], 5)
    first, second = (sp.DataLoader(pipe, batch_size=None) for _ in range(2))
    taken = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [taken, *second] == ids
    rows, seconds = batches_of([b"junk"] * 3)
    with pytest.raises(sp.DataError, match="every sample failed"):
        list(rows.batch_by(seconds, 0.7).decode(audio="audio", on_error="skip"))


def test_an_item_that_is_no_dict_does_not_take_its_batch_with_it():
    pipe = sp.source([{"txt": b"a"}, None, {"txt": b"b"}]).batch(3).decode(on_error="skip")
    with pytest.warns(UserWarning, match="skipped a sample.*not a NoneType"):
        assert list(pipe) == [[{"txt": "a"}, {"txt": "b"}]]


def test_audit_passes_and_a_random_crop_repeats_after_batch_by():
    rows, seconds = batches_of([file_of("WAV")] * 12)
    photos = rows.map(lambda row: {**row, "pgm": b"P5 16 16 255 " + bytes(range(256))})
    pipe = photos.batch_by(seconds, 0.7).decode(audio="audio", image_size=2, crop="random")
    one, other = (
        [row["pgm"].tolist() for batch in sp.DataLoader(pipe, batch_size=None) for row in batch]
        for _ in range(2)
    )
    assert one == other
    assert len(set(map(str, one))) > 6
    assert sp.audit(pipe, world_size=2, num_workers=0).ok
