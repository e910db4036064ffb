from vidground.extractors import classifiers


def test_labels_match_published_files(mirror, shared_data):
    labels = shared_data / "labels"
    (mirror / classifiers.SPORTS_1M.filename).symlink_to(labels / "sports1m.txt")
    (mirror / classifiers.ADE20K.filename).symlink_to(labels / "ade20k_object150_info.csv")
    sports_labels, scene_labels = (
        classifiers.load_sports1m_labels(),
        classifiers.load_ade20k_labels(),
    )
    assert (len(sports_labels), sports_labels[54]) == (487, "tennis")
    assert len(set(scene_labels)) == 150
    assert scene_labels[12].startswith("person") and scene_labels[44] == "chest of drawers"
    assert (
        classifiers.load_kinetics400_labels()
        == (labels / "kinetics400.txt").read_text().splitlines()
    )
