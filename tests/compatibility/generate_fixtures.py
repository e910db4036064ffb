"""The record of how `fixtures/` was written by commit 4cb957c. Do not run it again: see README.md.

It was run from the root of that commit: `python -m tests.compatibility.generate_fixtures`.
"""

import dataclasses
import inspect
import json
import logging
import os
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import torch
import transformers

import vidground
from tests.compatibility.harness import (
    FIXTURE_DIRECTORY,
    GENERATION_DIRECTORY,
    STORE,
    create_api_objects,
    list_options,
    run_command,
    run_json_command,
)

VIDEO_IDS = ["kitchen", "garden", "take #1 50% é"]
SENTENCES = ["a person opens the door", "a person eats a sandwich", "the person laughs"]
CPU_OPTIONS = "--device cpu --precision float32 --workers 1"
STORE_ENCODERS = "-e i3d:weights=random -e ade20k:weights=random,short_side=64,dtype=float32"
BERT = "-e bert:weights=weights/bert"

# Enough training that the scores of different spans differ by more than rounding error.
COMMON_SETTINGS = {
    "epochs": 30,
    "milestones": 29,
    "learning_rate": 0.01,
    "weight_decay": 0.01,
    "select_by": "mIoU",
    "batch_size": 2,
    "feature_dropout": 0,
    "width": 8,
}
MAP_SETTINGS = {"clips": 8, "dense_clips": 4, "joint_width": 8, "dropout": 0}
WINDOW_SETTINGS = {
    "batch_size": 8,
    "window_frames": "32,64",
    "training_window_frames": "32,64",
    "high_width": 4,
    "hidden_width": 8,
    "object_dropout": 0,
}
MODEL_SETTINGS = {
    "dptmo": MAP_SETTINGS
    | {"text_layers": 1, "heads": 2, "feedforward_width": 8, "conditioned_width": 4},
    "mmn": MAP_SETTINGS,
    "lgi": {"clips": 8, "heads": 2, "dropout": 0, "words": "learned", "word_width": 4},
    "mml": WINDOW_SETTINGS,
    "mac": WINDOW_SETTINGS,
    "tall": WINDOW_SETTINGS,
}
VIDEO_FEATURES = {
    "mmn": ["official", "ade20k"],
    "mml": ["official", "concepts=official", "objects=ade20k", "tsm=official"],
    "mac": ["official", "concepts=ade20k"],
}
TEXT_FEATURES = {
    "lgi": [],
    "mml": ["bert", "verb-object=bert"],
    "mac": ["bert", "verb-object=bert"],
}
INTERRUPTED_MODELS = ["dptmo", "lgi", "mml"]  # one for each network class
EXPORTS = {"mmn": "mmn.hdf5", "youmakeup": "youmakeup.hdf5", "npy": "npy", "lighthouse": "npz"}

# Text encoders have no random weights. An id needs only the digest of their files.
TEXT_WEIGHTS = {
    "siglip-text": "weights/siglip",
    "hf-clip-text": "weights/siglip",
    "verb-object": "weights/glove.txt",
}
RECIPE_ENCODERS = {
    "youmakeup": ["i3d", "c3d", "ade20k", "tsm", "distilbert", "bert"],
    "charades-sta": ["c3d", "tsm", "ade20k", "concepts", "bert", "verb-object"],
}
API_METHODS = {
    "Store": ["feature_sets", "video_ids", "read", "entry", "read_text"],
    "FeatureSet": ["id"],
    "Annotations": ["queries"],
    "Run": ["open"],
    "Grounder": ["rank"],
    "Search": ["video", "find", "refresh"],
    "SearchedVideo": ["find", "maps"],
    "ScoreMaps": ["save"],
}


def write_expected(name, value):
    text = json.dumps(value, indent=1, ensure_ascii=False)
    (FIXTURE_DIRECTORY / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_video(path, duration_seconds, seed):
    """Write moving colour gradients, 64 by 48 pixels at 8 frames per second."""
    Path(path).parent.mkdir(exist_ok=True)
    y, x = np.mgrid[:48, :64]
    rates = np.random.default_rng(seed).uniform(0.05, 0.4, (3, 3))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=8, width=64, height=48, pix_fmt="yuv420p")
        for index in range(8 * duration_seconds):
            channels = [np.sin(a * x + b * y + c * index) for a, b, c in rates]
            pixels = (127 + 120 * np.stack(channels, axis=-1)).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def write_weights():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(SENTENCES).split()})]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    layers = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    layers |= {"intermediate_size": 8, "initializer_range": 0.5}
    text = layers | {"vocab_size": len(words), "max_position_embeddings": 16}
    special_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    torch.manual_seed(1)
    models = {
        "bert": transformers.BertModel(transformers.BertConfig(**text)),
        "siglip": transformers.SiglipModel(
            transformers.SiglipConfig(text_config=text | special_ids, vision_config=layers)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(f"weights/{name}")
        tokenizer.save_pretrained(f"weights/{name}")
    write_file("weights/glove.txt", "door" + " 0.5" * 300 + "\n")
    # A stub of spaCy's model, whose files are part of verb-object's digest. It is never loaded.
    write_file("site-packages/en_core_web_sm/__init__.py", "")
    for name in ("config.cfg", "tok2vec/model", "tagger/model", "parser/model"):
        write_file(f"site-packages/en_core_web_sm/en_core_web_sm-3.8.0/{name}", name)


def write_inputs():
    Path("official").mkdir()
    rows = []
    for index, video_id in enumerate(VIDEO_IDS):
        write_video(f"videos/{video_id}.mp4", 6, index)
        features = np.random.default_rng(index).normal(size=(12, 6)).astype(np.float32)
        np.save(f"official/{video_id}.npy", features)
        for position, sentence in enumerate(SENTENCES):
            start = 1.75 * ((index + position) % 3)
            rows.append(f"{video_id},{start},{start + 2.25},{sentence},6\n")
    header = "video,start,end,sentence,video_duration\n"
    write_file("train.csv", header + "".join(rows[3:]))
    write_file("val.csv", header + "".join(rows[:3]))
    invalid_rows = "kitchen,4,2,reversed,6\nkitchen,1,9,too long,6\nkitchen,1,2,,6\nabsent,,,a,\n"
    write_file("invalid.csv", header + rows[0] + invalid_rows)
    write_file("one-query.csv", f"{header}short,0,1,{SENTENCES[0]},1\n")
    write_video("short/short.mp4", 1, 9)
    write_file("corrupt/corrupt.mp4", "not a video")
    write_weights()


def get_train_arguments(model, output_directory):
    return {
        "store": STORE,
        "train": "train.csv",
        "val": "val.csv",
        "out": output_directory,
        "preset": "small",
        "settings": COMMON_SETTINGS | MODEL_SETTINGS[model],
        "video_features": VIDEO_FEATURES.get(model, ["official"]),
        "text_features": TEXT_FEATURES.get(model, ["bert"]),
        "device": "cpu",
    }


def format_train_options(model, output_directory):
    arguments = get_train_arguments(model, output_directory)
    options = [f"--model {model}"]
    options += [f"--set {key}={value}" for key, value in arguments.pop("settings").items()]
    for name, values in arguments.items():
        for value in [values] if isinstance(values, str) else values:
            options.append(f"--{name.replace('_', '-')} {value}")
    return " ".join(options)


class InterruptingHandler(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("Epoch 28 of"):  # logged once last.pt has that epoch
            raise KeyboardInterrupt


def write_store():
    annotations = "--annotations train.csv --annotations val.csv"
    run_json_command(f"extract videos --store {STORE} {STORE_ENCODERS} {CPU_OPTIONS}")
    run_json_command(f"extract corrupt --store {STORE} {STORE_ENCODERS} {CPU_OPTIONS}", 1)
    run_json_command(f"extract --store {STORE} {BERT} {annotations} {CPU_OPTIONS}")
    run_json_command(f"import official --store {STORE} --name official --stride 0.5")
    store, arrays, feature_sets = vidground.open_store(STORE), {}, {}
    for feature_set in store.feature_sets():
        entries = {}
        if feature_set.kind == "text":
            for sentence, text in zip(SENTENCES, store.read_text("bert", SENTENCES), strict=True):
                arrays[f"bert/{sentence}/tokens"] = text.tokens
                arrays[f"bert/{sentence}/pooled"] = text.pooled
        else:
            for video_id in store.video_ids(feature_set.id):
                entries[video_id] = dataclasses.asdict(store.entry(feature_set.id, video_id))
                rows = store.read(feature_set.id, video_id)
                arrays[f"{feature_set.name}/{video_id}/features"] = rows.features
                arrays[f"{feature_set.name}/{video_id}/spans_seconds"] = rows.spans_seconds
        attributes = dataclasses.asdict(feature_set)
        feature_sets[feature_set.id] = {"attributes": attributes, "entries": entries}
    write_expected("store", {"feature_sets": feature_sets, "sentences": SENTENCES})
    np.savez_compressed(FIXTURE_DIRECTORY / "store.npz", **arrays)


def write_runs():
    runs = {}
    Path("predictions").mkdir()
    for model in MODEL_SETTINGS:
        train_command = f"train {format_train_options(model, f'runs/{model}')}"
        runs[model] = {"train_command": train_command, "report": run_json_command(train_command)}
        vidground.predict(
            "val.csv", store=STORE, run=f"runs/{model}", out=f"predictions/{model}.jsonl"
        )
    logger, handler = logging.getLogger("vidground"), InterruptingHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    for model in INTERRUPTED_MODELS:
        with suppress(KeyboardInterrupt):
            vidground.train(model, **get_train_arguments(model, f"interrupted/{model}"))
        options = format_train_options(model, f"interrupted/{model}")
        runs[model]["resume_command"] = f"train {options}"
    logger.removeHandler(handler)
    write_file("train-arguments.json", json.dumps(get_train_arguments("dptmo", "runs/dptmo")))
    write_expected("runs", runs)


def write_exports():
    commands = {}
    Path("exports").mkdir()
    for format_name, name in EXPORTS.items():
        command = f"export --store {STORE} --features ade20k --format {format_name}"
        if format_name == "lighthouse":
            command += " --annotations train.csv --annotations val.csv --text-features bert"
        run_json_command(f"{command} --out exports/{name}")
        with use_copy():
            report = run_json_command(f"import exports/{name} --store new.zarr --name exported")
        commands[name] = {"export_command": command, "import_report": report}
    write_expected("exports", commands)


@contextmanager
def use_copy():
    """Work in a copy of the workspace, as each test does."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(GENERATION_DIRECTORY, directory, dirs_exist_ok=True)
        with chdir(directory):
            yield


def record_command(command, exit_code=0, setup=(), volatile_keys=()):
    with use_copy():
        for setup_command in setup:
            run_json_command(setup_command)
        output = run_json_command(command, exit_code)
    return {
        "setup": setup,
        "command": command,
        "exit_code": exit_code,
        "volatile_keys": volatile_keys,
        "output": output,
    }


def record_json_outputs(sweep_command):
    siglip = f"--store new.zarr -e siglip:weights=weights/siglip {CPU_OPTIONS}"
    sentence = f"'{SENTENCES[0]}'"
    run_options = f"--store {STORE} --run runs/dptmo --device cpu"
    outputs = {
        "extract": record_command(f"extract videos --annotations invalid.csv {siglip}"),
        "extract-failure": record_command(f"extract short corrupt {siglip}", 1),
        "extract-rerun": record_command(
            f"extract videos --store {STORE} {STORE_ENCODERS} {BERT} {CPU_OPTIONS} "
            "--annotations train.csv --annotations val.csv"
        ),
        "dry-run": record_command(
            f"extract videos short corrupt --store {STORE} {STORE_ENCODERS} --dry-run"
        ),
        "status": record_command(f"status --store {STORE}"),
        "verify": record_command(f"verify --store {STORE}"),
        "annotations": record_command("annotations invalid.csv"),
        "import": record_command("import official --store new.zarr --name official --stride 0.5"),
        "import-rerun": record_command(
            f"import official --store {STORE} --name official --stride 0.5"
        ),
        "export": record_command(
            f"export --store {STORE} --features i3d --format lighthouse --out new "
            "--annotations val.csv"
        ),
        "sweep": record_command(sweep_command),
        "predict": record_command(f"predict {run_options} --annotations val.csv --out new.json"),
        "evaluate": record_command("evaluate predictions/dptmo.jsonl --annotations val.csv"),
        "search": record_command(f"search {sentence} {run_options} --top 3"),
        "search-clips": record_command(
            f"search {sentence} {run_options} --video kitchen --top 1 --clips clips",
            setup=[f"extract videos --store {STORE} {STORE_ENCODERS} {CPU_OPTIONS}"],
            volatile_keys=["clip"],
        ),
        "search-zero-shot": record_command(
            f"search {sentence} --store new.zarr --video kitchen --top 1 --device cpu",
            setup=[f"extract videos --annotations val.csv {siglip}"],
            volatile_keys=["start_seconds", "end_seconds", "score"],
        ),
        "classes": record_command(f"classes kitchen --store {STORE} -e i3d --top 1"),
        "weights-download": record_command("weights download bert:weights=weights/bert"),
    }
    write_expected("json_outputs", outputs)


def record_set_ids():
    encoders = run_json_command("encoders")
    write_expected("encoders", encoders)
    specs = {}
    for encoder in encoders:
        name = encoder["name"]
        weights = "random" if encoder["kind"] == "video" else TEXT_WEIGHTS.get(name, "weights/bert")
        specs[name] = f"-e {name}:weights={weights}"
    selections = {"defaults": " ".join(specs.values())}
    for recipe, names in RECIPE_ENCODERS.items():
        selections[recipe] = " ".join([f"--recipe {recipe}", *(specs[name] for name in names)])
    # This shard has no video and no sentence, so the sets are reported and no network is built.
    command = "extract short --annotations one-query.csv --store new.zarr --shard 500/1000"
    write_expected(
        "set_ids",
        {name: record_command(f"{command} {options}") for name, options in selections.items()},
    )


def record_random_features():
    specs = ["i3d", "c3d", "tsm:frames=8", "ade20k:short_side=64"]
    options = " ".join(f"-e {spec}" for spec in specs)
    command = f"extract short --store new.zarr {options} --weights random {CPU_OPTIONS}"
    with use_copy():
        run_json_command(command)
        store = vidground.open_store("new.zarr")
        arrays = {s.id: store.read(s.id, "short").features for s in store.feature_sets()}
    write_expected("random_features", {"command": command})
    np.savez_compressed(FIXTURE_DIRECTORY / "random_features.npz", **arrays)


def record_interfaces():
    commands = {}
    pending = [""]
    while pending:
        command = pending.pop(0)
        commands[command] = list_options(command)
        listing = run_command(f"{command} --help")[1].partition("Commands:")[2]
        names = re.findall(r"^  (\w[\w-]*)", listing, re.MULTILINE)
        pending += [f"{command} {name}".strip() for name in names]
    functions, errors = {}, {}
    for name in vidground.__all__:
        member = getattr(vidground, name)
        if name.endswith("Error"):
            errors[name] = [b.__name__ for b in member.__mro__ if b.__name__ in vidground.__all__]
            continue
        parameters = inspect.signature(member).parameters.values()
        functions[name] = {
            "positional": [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD],
            "keyword_only": [p.name for p in parameters if p.kind == p.KEYWORD_ONLY],
            "optional": [p.name for p in parameters if p.default is not p.empty],
        }
    with use_copy():
        members = {}
        for name, value in create_api_objects().items():
            has_public_fields = name == "FeatureSet" or name not in API_METHODS
            fields = dataclasses.fields(value) if has_public_fields else ()
            members[name] = [*API_METHODS.get(name, []), *(field.name for field in fields)]
    write_expected(
        "interfaces",
        {"commands": commands, "functions": functions, "errors": errors, "members": members},
    )


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    FIXTURE_DIRECTORY.mkdir()  # fails if the fixtures exist
    Path(GENERATION_DIRECTORY).mkdir(parents=True)
    os.chdir(GENERATION_DIRECTORY)
    write_inputs()
    sys.path.insert(0, f"{GENERATION_DIRECTORY}/site-packages")
    write_store()
    write_runs()
    sweep_command = f"sweep {format_train_options('tall', 'sweep')} --axis seed=1,2"
    run_json_command(sweep_command)
    write_exports()
    with tarfile.open(FIXTURE_DIRECTORY / "workspace.tar.xz", "w:xz") as archive:
        archive.add(".", filter=remove_owner)
    record_json_outputs(sweep_command)
    record_set_ids()
    record_random_features()
    record_interfaces()


if __name__ == "__main__":
    main()
