"""Folders of images as data: how files are read and varied, and what a model remembers."""

import csv
import json
import shutil
import struct
from collections import Counter, UserList

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import deuteron as lbann
from deuteron.cli import main
from deuteron.data.fields import Sliceable
from deuteron.data.images import augmentation
from deuteron.data.images.field import Images
from distmat import Grid
from tests.support.grids import message_on_all_ranks, on_grid
from tests.support.idx import write_bars
from tests.support.images import COLOURS, pixels_of, write_colours
from tests.support.resumable import Interrupt

pytestmark = pytest.mark.usefixtures("reference_backend")

# Four flat quarters, which survive a lossy format, and show any turn.
GREY = np.kron([[0, 85], [170, 255]], np.ones((16, 24))).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], GREY // 2], axis=-1)


def turned(orientation, undoing, array=COLOUR):
    def save(path):
        (exif := Image.Exif())[274] = orientation
        options = FINE if path.suffix == ".jpg" else {}
        Image.fromarray(array).transpose(undoing).save(path, exif=exif, **options)

    return save


def with_a_malformed_tag(path):
    """Its resolution is text, where EXIF wants a fraction."""
    tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 3, 282, 2, 3, b"72", 0)
    saved(COLOUR[::-1, ::-1], exif=b"Exif\0\0II*\0\x08\0\0\0" + tags, **FINE)(path)


def saved(array, mode=None, **options):
    image = Image.fromarray(array)
    return lambda path: (image.convert(mode) if mode else image).save(path, **options)


FINE = {"quality": 100, "subsampling": 0}
INK = np.stack([0 * GREY, 255 - GREY], axis=-1)  # black, on nothing
FORMS = {
    "plain.bmp": (saved(COLOUR), COLOUR),
    "upper.JPG": (saved(COLOUR, **FINE), COLOUR),
    "progressive.jpeg": (saved(COLOUR, progressive=True, **FINE), COLOUR),
    "cmyk.jpg": (saved(COLOUR, "CMYK", **FINE), COLOUR),
    "cmyk.tif": (saved(COLOUR, "CMYK"), COLOUR),
    "png-in-disguise.jpg": (saved(COLOUR, format="PNG"), COLOUR),
    "palette.gif": (saved(COLOUR), COLOUR),
    "palette.png": (lambda path: Image.fromarray(COLOUR).quantize().save(path), COLOUR),
    "lossless.webp": (saved(COLOUR, lossless=True), COLOUR),
    "opaque.png": (saved(COLOUR, "RGBA"), COLOUR),
    "right.jpg": (turned(6, Image.Transpose.ROTATE_90), COLOUR),
    "left.png": (turned(8, Image.Transpose.ROTATE_270), COLOUR),
    "mirrored.jpg": (turned(2, Image.Transpose.FLIP_LEFT_RIGHT), COLOUR),
    "flipped.png": (turned(4, Image.Transpose.FLIP_TOP_BOTTOM), COLOUR),
    "transposed.png": (turned(5, Image.Transpose.TRANSPOSE), COLOUR),
    "transverse.png": (turned(7, Image.Transpose.TRANSVERSE), COLOUR),
    "right.tif": (turned(6, Image.Transpose.ROTATE_90, GREY), GREY),
    "sloppy.jpg": (with_a_malformed_tag, COLOUR),
    "grey.png": (saved(GREY), GREY),
    "alpha.png": (saved(INK), GREY),
    "rgba.png": (saved(INK, "RGBA"), GREY),
    "keyed.png": (saved(np.where(GREY == 255, 7, GREY), transparency=7), GREY),
    "16.png": (saved(GREY.astype(np.uint16) * 257), GREY),
    "16.pgm": (saved(GREY.astype(np.uint16) * 257), GREY),
    "16.tiff": (saved((GREY.astype(np.uint16) * 257).astype(">u2")), GREY),
    "16-negative.tif": (saved(~(GREY.astype(np.uint16) * 257), tiffinfo={262: 0}), GREY),
    "16-keyed.png": (saved(np.where(GREY == 255, 7, GREY * np.uint16(257)), transparency=7), GREY),
    "1.png": (saved(GREY > 100), 255 * (GREY > 100)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_gives_the_picture_that_a_viewer_shows(name, tmp_path):
    save, shown = FORMS[name]
    save(tmp_path / name)
    files, shown = lbann.ImageFolder(tmp_path).files, np.atleast_3d(shown) * np.ones(3)
    assert_allclose(Images(files, [3, 32, 48])[:][0], shown.transpose(2, 0, 1), atol=2)
    assert_allclose(Images(files, [1, 32, 48])[:][0, 0], shown @ [0.299, 0.587, 0.114], atol=2)


@pytest.mark.parametrize(("suffix", "tolerance"), [(".png", 0), (".jpg", 3)])
def test_an_image_is_scaled_to_cover_the_size_and_cropped(suffix, tolerance, tmp_path):
    rows, columns = np.indices((200, 320))
    Image.fromarray((rows * 0.4 + columns * 0.5).astype(np.uint8)).save(
        path := tmp_path / f"a{suffix}"
    )
    expected = ImageOps.fit(Image.open(path), (6, 8), Image.Resampling.BILINEAR)
    assert_allclose(Images([path], [1, 8, 6])[:][0, 0], expected, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_of_an_unknown_range_are_refused(dtype, tmp_path):
    (image := Image.fromarray(GREY.astype(dtype))).save(tmp_path / "a.tif")
    for source in image, tmp_path / "a.tif":
        with pytest.raises(ValueError, match="32 bits, whose range is unknown"):
            Images([source], [1, 32, 48])[:]


def test_default_dims(tmp_path):
    write_colours(tmp_path / "alike", sizes=[(5, 7)])
    write_colours(tmp_path / "mixed", 3, sizes=[(70, 90), (300, 80), (9, 9)])
    saved(GREY)(tmp_path / "alike" / "red" / "grey.png")
    (tmp_path / "grey").mkdir()
    saved(GREY)(tmp_path / "grey" / "a.png")
    found = {p.name: lbann.ImageFolder(p).format(None).dims for p in tmp_path.iterdir()}
    assert found == {"alike": [3, 5, 5], "mixed": [3, 64, 64], "grey": [1, 32, 48]}


class Seen(lbann.Callback):
    """Collects what the Input gives in each pass."""

    def setup(self, run):
        self.passes = {}

    def on_batch_begin(self, run):
        run.keep([run.network.find("x")])

    def on_batch_end(self, run):
        found = run.results.outputs[run.network.find("x")][0].to_numpy().T
        self.passes.setdefault((run.mode, run.epoch), []).extend(found)

    on_batch_evaluate_begin, on_batch_evaluate_end = on_batch_begin, on_batch_end


def classifier(epochs=2, callbacks=(), layout="data_parallel", **options):
    x = lbann.Input(data_field="samples", name="x", data_layout=layout, **options)
    y = lbann.Softmax(lbann.FullyConnected(x, num_neurons=3, has_bias=True), name="y")
    loss = lbann.CrossEntropy(y, lbann.Input(data_field="labels"))
    return lbann.Model(epochs, objective_function=loss, callbacks=callbacks)


def train(model, data, grid=None, **options):
    lbann.run(
        lbann.Trainer(5), model, data, lbann.Adam(0.02), grid=grid, dtype="float64", **options
    )
    return model


def test_a_folder_trains_as_its_arrays_do_and_the_model_remembers_how(tmp_path):
    files = write_colours(tmp_path / "pictures")
    for junk in (
        ".DS_Store",
        "red/Thumbs.db",
        "red/._00.png",
        "red/Icon\r",
        ".ipynb_checkpoints/a.png",
        "notes.txt",
    ):
        (path := tmp_path / "pictures" / junk).parent.mkdir(exist_ok=True)
        path.write_bytes(b"\0")
    mean, std, raw = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.4]), pixels_of(files)
    folder = lbann.ImageFolder(tmp_path / "pictures", mean=mean, std=std)
    arrays = {"samples": (raw / 255 - mean[:, None, None]) / std[:, None, None]}
    plain = train(classifier(), {"train": arrays | {"labels": np.arange(18) // 6}})
    train(classifier(), folder).save(tmp_path / "saved")
    model, expected = lbann.load(tmp_path / "saved"), plain.predict(arrays, "y")
    assert model.data_info["classes"] == folder.classes == list(COLOURS)
    for given in files, folder, list(map(Image.open, files)), raw, raw.transpose(0, 2, 3, 1):
        assert_allclose(model.predict({"samples": given}, "y"), expected, atol=1e-12)
    assert_allclose(model(files, outputs="y"), expected, atol=1e-12)
    assert model.train_step({"samples": files[-2:], "labels": ["red", "red"]}) < 0.1
    with pytest.raises(ValueError, match="does not know how to resize and scale images"):
        plain.predict({"samples": files}, "y")
    for scaled in raw / 255, Sliceable(raw / 255):  # as a PyTorch tensor is
        with pytest.raises(ValueError, match="takes pixels from 0 to 255, but"):
            model.predict({"samples": scaled}, "y")
    model.epochs = 0
    train(model, {"test": UserList((x, 0) for x in raw)})
    with pytest.raises(ValueError, match="takes pixels from 0 to 255, but"):
        train(model, {"test": UserList((x / 255, 0) for x in raw)})
    with pytest.raises(ValueError, match=r"takes images with the dims \[3, 8, 8\]"):
        train(model, lbann.ImageFolder(folder.path, size=4))


def test_augmentation_is_alike_on_any_grid_and_after_a_resume_and_off_in_tests(tmp_path):
    write_colours(tmp_path / "data" / "train", 3, sizes=[(9, 12), (14, 8)])
    tested = write_colours(tmp_path / "data" / "Val", 1, sizes=[(6, 6)])

    def noise(image):
        return image.point(lambda v, shift=np.random.randint(30): v + shift)  # noqa: B008

    def passes(grid=None, layout="data_parallel", extra=()):
        folder = lbann.ImageFolder(tmp_path / "data", 6, augment=[*augmentation.STRENGTHS, noise])
        train(classifier(2, [seen := Seen(), *extra], layout), folder, grid)
        return seen.passes

    whole = passes()
    assert_allclose(whole["validate", 2], pixels_of(tested).reshape(3, -1) / 255)
    assert len({row.tobytes() for epoch in (0, 1) for row in whole["train", epoch]}) == 18
    np.testing.assert_equal(on_grid((2, 2), lambda g: passes(g, "model_parallel"))[-1], whole)
    saving = lbann.CallbackCheckpoint(checkpoint_dir=tmp_path / "saved", checkpoint_steps=1)
    with pytest.raises(InterruptedError):
        passes(extra=[saving, Interrupt(3)])
    assert_array_equal(passes(extra=[saving])["train", 1], whole["train", 1][5:])


def drawn(augment, array=GREY):
    images = Images(
        [Image.fromarray(array)] * 40, [1, 32, 48], augmentation.Augmentation.of(augment)
    )
    return images[:][:, 0]


def test_each_augmentation_does_what_it_says():
    for name, mirrored in ("flip", GREY[:, ::-1]), ("vflip", GREY[::-1]):
        kinds = Counter((x == GREY).all() - 1.0 * (x == mirrored).all() for x in drawn(name))
        assert min(kinds[1], kinds[-1]) > 10 > kinds[0] == 0
    rows, columns = np.indices(GREY.shape).astype(np.uint8)
    areas = np.prod([np.ptp(drawn("crop=0.25", x), (1, 2)) / np.ptp(x) for x in (rows, columns)], 0)
    assert 0.25 * 3 / 4 * 0.9 < areas.min() < 0.4
    assert 0.7 < areas.max() <= 1
    assert np.abs(drawn({"shift": 0.25}, columns)[:, 16, 24] - 24).max() in (10, 11, 12)
    slopes = np.diff(drawn("rotate=30", 5 * columns)[:, [6, 26], 24]) / 100
    assert 0.4 < np.abs(slopes).max() < np.sin(np.radians(31))
    factors = drawn("color", 0 * GREY + 100).mean((1, 2)) / 100
    assert 0.8 <= factors.min() < 0.9 < 1.1 < factors.max() <= 1.2


@pytest.mark.parametrize("layout", ["data_parallel", "model_parallel"])
def test_the_ranks_together_decode_each_image_once_an_epoch(layout, tmp_path, monkeypatch):
    files, reads, decoded = write_colours(tmp_path), [], augmentation.decoded
    monkeypatch.setattr(augmentation, "decoded", lambda x, *a: reads.append(x) or decoded(x, *a))
    on_grid((3, 1), lambda grid: train(classifier(layout=layout, dims=(3, 4, 4)), tmp_path, grid))
    assert Counter(reads) == dict.fromkeys(map(str, files), 2)


@pytest.mark.parametrize("part", ["train", "test"])
def test_a_truncated_image_is_named_on_all_ranks_before_any_work_is_lost(part, tmp_path):
    files = {p: write_colours(tmp_path / p, 2, suffixes=[".jpg"]) for p in ("train", "test")}
    (damaged := files[part][1]).write_bytes(damaged.read_bytes()[:-20])

    def work(comm):
        try:
            train(model := classifier(), lbann.ImageFolder(tmp_path, 8, 3), Grid(comm))
        finally:
            assert model.state.progress.epochs == 0

    message = message_on_all_ranks(ValueError, work)
    assert f"cannot read the image {damaged}: image file is truncated" in message


def test_parts_and_classes_are_found(tmp_path):
    write_colours(tmp_path / "a", 1)
    (tmp_path / "a" / "red").rename(tmp_path / "a" / "train")
    (tmp_path / "a" / "blue" / "deeper").symlink_to(tmp_path / "a" / "train")
    (tmp_path / "a" / "blue" / "circle").symlink_to(tmp_path / "a")
    assert lbann.ImageFolder(tmp_path / "a").part("train").labels == [
        "blue",
        "blue",
        "green",
        "train",
    ]
    shutil.copytree(tmp_path / "a" / "green", tmp_path / "b" / "test")
    write_colours(tmp_path / "b" / "Training", 1)
    with pytest.warns(
        UserWarning, match=r"Leaving out 1 image\(s\) that are in no subfolder of test"
    ):
        assert list(train(classifier(1), tmp_path / "b").history) == ["train"]
    write_colours(tmp_path / "c", 1)
    (tmp_path / "c" / "red").rename(tmp_path / "c" / "Red")
    with pytest.raises(ValueError, match="unknown class 'Red'; did you mean 'red'"):
        train(model := classifier(), {"train": tmp_path / "b" / "Training", "test": tmp_path / "c"})
    assert model.data_info == {}


@pytest.mark.parametrize(
    ("tops", "modes"),
    [
        ("test_set training_set", ["test", "train"]),
        ("seg_test seg_train", ["test", "train"]),
        ("TrainImages ValImages", ["train", "validate"]),
        ("train2017 val2017", ["train", "validate"]),
        ("bullet_train test_tube", None),
    ],
)
def test_parts_may_have_longer_names_that_match(tops, modes, tmp_path):
    for top in tops.split():
        write_colours(tmp_path / top, 1)
    folder = lbann.ImageFolder(tmp_path)
    assert folder.modes == (modes or ["train"])
    assert folder.classes == (list(COLOURS) if modes else tops.split())


@pytest.mark.parametrize(
    ("filled", "empty", "note"),
    [
        ([""], ["cyan"], "that have no images: 'cyan'"),
        (["train"], ["val/red"], "that have no images: 'val'"),
        (["pets"], [], "pets; if its subfolders are the classes"),
        (["a/train", "a/test", "b/train"], [], "Taking 'test', 'train' within each class"),
    ],
)
def test_a_doubtful_layout_gets_a_note(filled, empty, note, tmp_path):
    for name in filled:
        write_colours(tmp_path / name, 1)
    for name in empty:
        (tmp_path / name).mkdir(parents=True)
    (folder := lbann.ImageFolder(tmp_path)).parts()
    (found,) = folder.notes
    assert note in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "flips"}, "did you mean 'flip'"),
        ({"augment": "crop=32"}, "strength of crop must be above 0 and at most 1, not '32'"),
        ({"augment": np.asarray}, "must return a Pillow image"),
        ({"size": (3, 8, 8)}, "size must be a side, or a height and a width"),
        ({"mean": 127.5}, "mean is of pixels from 0 to 1"),
        ({"channels": 1, "std": [0.2] * 3}, "one for each of the 1 channel"),
    ],
)
def test_slips_are_refused(options, message, tmp_path):
    write_colours(tmp_path, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        train(classifier(), lbann.ImageFolder(tmp_path, **options))


def command(line):
    return main(line.split())


def predictions(path):
    with open(path) as file:
        return {row["file"]: row["label"] for row in csv.DictReader(file)}


def test_the_commands_train_resume_fine_tune_and_predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mixed = {"sizes": [(9, 12), (14, 8)], "suffixes": [".JPG", ".png", ".bmp"]}
    write_colours(tmp_path / "data" / "train", 8, **mixed)
    files = write_colours(tmp_path / "data" / "val", 2, 1, **mixed)
    training = (
        "train --data data --model lenet --augment crop flip --batch-size 6 --weight-decay 0.1 "
        "--checkpoint saved --json data/results.json --tensorboard runs --epochs"
    )
    assert command(f"{training} 2") == command(f"{training} 4") == 0
    assert "(3 classes: 'blue', 'green', 'red') from 3×8×8" in capsys.readouterr().out
    results = json.loads((tmp_path / "data" / "results.json").read_text())
    assert (len(results["losses"]), results["test_accuracy"]) == (4, 1)
    assert repr(lbann.load("saved").optimizer) == "AdamW(weight_decay=0.1)"
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert command("train --data data/val --fine-tune saved --checkpoint tuned --epochs 1") == 0
    assert command("predict tuned --data data/val -o data/val/all.csv") == 0
    expected = {f"{file.parent.name}/{file.name}": file.parent.name for file in files}
    assert predictions("data/val/all.csv") == expected
    assert command("predict saved --data data/val/red/01.png -o one.csv") == 0
    assert predictions("one.csv") == {"01.png": "red"}
    shutil.copytree("data/val", "new/test")
    for loose in "new/a.bmp", "new/test/b.bmp":
        saved(COLOUR)(loose)
    assert command("predict saved --data new -o new.csv") == 0
    assert predictions("new.csv").keys() == {f"test/{name}" for name in [*expected, "b.bmp"]}
    assert "only the test part, and not the 1 other image(s)" in capsys.readouterr().err
    assert command(f"{training} 5 --tensorboard {max((tmp_path / 'saved').glob('*/*.0*'))}") != 0
    assert "--tensorboard would write into a checkpoint" in capsys.readouterr().err
    files[0].unlink()
    assert command(f"{training} 5") != 0
    assert "is of other data" in capsys.readouterr().err


def test_predict_takes_files_if_the_model_knows_their_scaling(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_colours(tmp_path / "data", 4)
    train(classifier(4), "data").save("script")
    assert command("predict script --data data -o p.csv") == 0
    assert all(file.startswith(label) for file, label in predictions("p.csv").items())
    (tmp_path / "idx").mkdir()
    write_bars(tmp_path / "idx", side=8)
    assert command("train --data idx --epochs 1 --hidden 4 --checkpoint bars") == 0
    saved(GREY[::4, ::6])(tmp_path / "a.png")
    assert command("predict bars --data a.png --layer output -o p.npy") == 0
    expected = lbann.load("bars").predict({"samples": GREY[None, None, ::4, ::6]}, "output")
    assert_allclose(np.load("p.npy"), expected, rtol=1e-6)
    assert command("train --epochs 1 --hidden 4 --checkpoint digits") == 0
    assert command("predict digits --data a.png") != 0
    assert "was not trained on pixels from 0 to 255" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data .", "has the classes ['data'], and a classifier needs two or more"),
        ("--data data/red/00.png", "must be a folder of images"),
        ("--data data --label red", "--label is not for images"),
        ("--data data --plot data/red/curves.png", "would add an image to the data"),
        ("--augment flip", "--augment needs --data with a folder of images"),
    ],
)
def test_slips_on_the_command_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_colours(tmp_path / "data", 2)
    assert command(f"train {options}") != 0
    assert message in capsys.readouterr().err
