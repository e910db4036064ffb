from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vidground.pipeline.videos.discovery import VideoFile, find_videos, select_shard


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1000), max_size=30), st.integers(1, 8), st.randoms())
def test_shards_are_a_balanced_partition_for_any_input_order(sizes, count, random):
    videos = [VideoFile(str(index), Path(), size) for index, size in enumerate(sizes)]
    shards = [select_shard(random.sample(videos, len(videos)), i, count) for i in range(count)]
    assert sorted(video.id for shard in shards for video in shard) == sorted(v.id for v in videos)
    loads = [sum(max(video.size_bytes, 1) for video in shard) for shard in shards]
    assert max(loads) - min(loads) <= max([1, *sizes])


def test_image_directory_is_a_video_only_with_a_frame_rate(tmp_path):
    (tmp_path / "-clip.v2").mkdir()
    for index in range(3):
        Image.new("RGB", (8, 8)).save(tmp_path / "-clip.v2" / f"{index:04}.png")
    assert find_videos([tmp_path]) == []
    (slow,), (fast,) = find_videos([tmp_path], 5), find_videos([tmp_path], 10)
    assert slow.id == "-clip.v2"
    assert fast.create_record(slow.create_record(None)).digest != slow.create_record(None).digest
