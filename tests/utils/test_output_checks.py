import pytest
from PIL import Image

from mixdet.errors import InputError
from mixdet.utils.files import OutputKind, check_output, is_output
from mixdet.visualization.drawing import save_drawing

HEADER = b"image,label,score,xmin,ymin,xmax,ymax"


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"mixdet model\nformat 1\n", OutputKind.MODEL),
        (HEADER + b'\n"a.jpg","cat",1,0,0,5,5\n', OutputKind.DETECTIONS),
        (
            b'{"info": {"description": "Detections by mixdet"},\n"annotations": [',
            OutputKind.DETECTIONS,
        ),
        (b"<!DOCTYPE html>\n<title>mixdet training report</title>", OutputKind.TRAINING_REPORT),
        (HEADER + b"\r\na.jpg,edited in a spreadsheet,1,0,0,5,5\r\n", None),
        (b'{"info": {"description": "Detections by mixdet"}, "annotations": [', None),
        (b'[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]', None),
        (b"\x89HDF\r\n", None),
    ],
)
def test_check_output_accepts_only_same_kind(tmp_path, content, kind):
    (tmp_path / "a").write_bytes(content)
    for other in OutputKind:
        if other is kind:
            check_output(tmp_path / "a", other)
        else:
            with pytest.raises(InputError, match="a: exists, and is not"):
                check_output(tmp_path / "a", other)


@pytest.mark.parametrize("name", ["a.jpg", "a.PNG", "a.boxes.jpg"])
def test_is_output_distinguishes_drawing_from_photo(tmp_path, name):
    image = Image.effect_noise((90, 90), 50)
    image.save(tmp_path / name)
    assert not is_output(tmp_path / name, OutputKind.DRAWING)
    save_drawing(image, tmp_path / name)
    assert is_output(tmp_path / name, OutputKind.DRAWING)


def test_is_output_recognises_unmarked_drawing_by_suffix(tmp_path):
    for name in ("a.jpg", "a.boxes.jpg"):
        Image.new("RGB", (9, 9)).save(tmp_path / name, quality=90)
        assert is_output(tmp_path / name, OutputKind.DRAWING) == (name == "a.boxes.jpg")


def test_check_output_leaves_no_file_and_names_unwritable_path(tmp_path):
    (tmp_path / "empty").touch()
    check_output(tmp_path / "empty", OutputKind.MODEL)
    check_output(tmp_path / "new/directory/a.h5", OutputKind.MODEL)
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]
    for path in (tmp_path, tmp_path / "empty/a.h5"):
        with pytest.raises(InputError, match=f"{path.name}: cannot be written"):
            check_output(path, OutputKind.MODEL)
