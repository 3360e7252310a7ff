"""Point-cloud files. Each format's own library saves the inputs and reads the outputs."""

import struct
import sys

import laspy
import lzf
import numpy as np
import plyfile
import pypcd4
import pytest
from laspy.vlrs.vlrlist import VLRList

from dpengine.errors import UsageError
from dpengine.lidar.formats import SUFFIXES, read_cloud, rows, write_cloud
from dpengine.lidar.label_map import LabelMap

COUNT = 60
RNG = np.random.default_rng(0)
XYZ = (RNG.integers(-40_000, 40_000, (COUNT, 3)) / 1000).astype("f4")
SURVEY = np.round(XYZ.astype("f8"), 3) + np.array([770_000, 6_280_000, 0])
INTENSITY = RNG.integers(0, 256, COUNT).astype("f4")
OWN_LABELS = RNG.integers(1, 7, COUNT).astype("u1")
OWN_COLORS = RNG.integers(0, 256, (COUNT, 3)).astype("u1")
CLASSES = np.resize([0, 1, -100], COUNT)
CLASS_COLORS = np.resize([(1, 2, 255), (200, 0, 7), (128, 128, 128)], (COUNT, 3))
RAW_IDS = np.resize([10, 40, 0], COUNT)
RGB = ("red", "green", "blue")
OTHERS = (".ply", ".pcd", ".las", ".laz")


def label_map(second_id=40):
    return LabelMap(("car", "road"), ((10,), (second_id,)), ((1, 2, 255), (200, 0, 7)), (0,))


@pytest.fixture(autouse=True)
def _small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rows, "CHUNK_BYTES", 900)


def table(xyz=XYZ, **fields):
    columns = dict(zip("xyz", xyz.T, strict=True)) | fields
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def save_ply(name, points, before=(), after=(), **options):
    vertex = plyfile.PlyElement.describe(points, "vertex")
    plyfile.PlyData([*before, vertex, *after], **options).write(name)
    return name


def save_pcd(name, points, encoding="binary"):
    names = points.dtype.names
    columns, types = [points[n] for n in names], [points.dtype[n] for n in names]
    pypcd4.PointCloud.from_points(columns, names, types).save(name, pypcd4.Encoding(encoding))
    return name


def make_las(xyz=SURVEY, version="1.4", point_format=6):
    las = laspy.create(point_format=point_format, file_version=version)
    las.header.scales, las.header.offsets = [0.001] * 3, xyz[0].round()
    las.x, las.y, las.z = xyz.T
    las.intensity, las.classification = INTENSITY, OWN_LABELS
    return las


def save(name, xyz=XYZ):
    points = table(xyz, intensity=INTENSITY)
    if name.lower().endswith(".bin"):
        points.tofile(name)
    elif name.lower().endswith((".las", ".laz")):
        make_las(xyz.astype("f8")).write(name)
    else:
        (save_ply if name.lower().endswith(".ply") else save_pcd)(name, points)
    return name


def load(name):
    """Positions, labels, 8-bit colours and all fields."""
    if name.endswith((".las", ".laz")):
        las = laspy.read(name)
        return las.xyz, las.classification, np.column_stack([las[c] for c in RGB]) / 257, las
    if name.endswith(".ply"):
        data = plyfile.PlyData.read(name, mmap=False)["vertex"].data
        colors = np.column_stack([data[c] for c in RGB])
    else:
        data = pypcd4.PointCloud.from_path(name).pc_data
        colors = pypcd4.PointCloud.decode_rgb(data["rgb"].copy())
    return np.column_stack([data[axis] for axis in "xyz"]), data["label"], colors, data


def faces():
    polygons = np.array([([0, 1, 2],), ([2, 3, 4, 5],)] * 9, [("vertex_indices", "O")])
    return plyfile.PlyElement.describe(polygons, "face")


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected)


def assert_close(actual, expected, metres):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=metres)


# Reading


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_gives_the_same_points(suffix):
    cloud = read_cloud(save(f"SCAN{suffix.upper()}"))
    assert (len(cloud), cloud.positions.dtype, cloud.intensity.dtype) == (COUNT, "f8", "f4")
    assert_equal(cloud.positions.astype("f4"), XYZ)
    assert_equal(cloud.intensity, INTENSITY)


def test_the_fifth_column_of_nuscenes_is_kept(tmp_path):
    table(intensity=INTENSITY, ring=OWN_LABELS.astype("f4")).tofile("a.pcd.bin")
    cloud = read_cloud("a.pcd.bin", columns=5)
    assert_equal(cloud.field("column_5"), OWN_LABELS)
    write_cloud("b.pcd.bin", cloud, CLASSES, label_map())
    assert (tmp_path / "b.pcd.bin").read_bytes() == (tmp_path / "a.pcd.bin").read_bytes()
    assert_equal(np.fromfile("b.pcd.label", "<u4"), RAW_IDS)


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
def test_a_mesh_is_read_and_its_faces_are_mentioned(options, place):
    points = table(SURVEY, scalar_Intensity=INTENSITY, scalar_Label=OWN_LABELS.astype("f4"))
    cloud = read_cloud(save_ply("a.ply", points, **{place: [faces()]}, **options))
    assert_equal(cloud.positions, SURVEY)
    assert_equal(cloud.intensity, INTENSITY)
    assert_equal(cloud.raw_ids, OWN_LABELS)
    with pytest.warns(RuntimeWarning, match="`face`"):
        write_cloud("b.ply", cloud, CLASSES, label_map())


def test_text_as_people_save_it_keeps_its_digits(tmp_path):
    text = (
        "\ufeffply\nformat ascii 1.0\ncomment Zürich\nelement vertex 2\nproperty float X\n"
        "property float Y\nproperty float Z\nproperty uchar Reflectance\nend_header\n"
        "770000.123 6280000.456\t0.5 3.0 \n\n nan 2 3 255\n\n"
    )
    (tmp_path / "a.ply").write_bytes(text.replace("\n", "\r\n").encode())
    cloud = read_cloud("a.ply")
    assert_equal(cloud.positions, [[770000.123, 6280000.456, 0.5], [np.nan, 2, 3]])
    assert (cloud.intensity.tolist(), cloud.intensity_max, cloud.raw_ids) == ([3, 255], 255, None)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_an_organised_pcd_with_padding_keeps_its_shape(tmp_path, encoding):
    xyz, pairs = XYZ.copy(), np.arange(COUNT * 2, dtype="<i2").reshape(-1, 2)
    xyz[::7] = np.nan
    padding = np.zeros((COUNT, 4), "u1")
    fields = [*xyz.T, padding, INTENSITY, pairs, padding]
    if encoding == "ascii":
        body = "".join(" ".join(map(str, x)) + "\n" for x in np.column_stack(fields)).encode()
    elif encoding == "binary":  # PCL pads the file too
        body = b"".join(field[row].tobytes() for row in range(COUNT) for field in fields)
        body += bytes(3000)
    else:
        plain = b"".join(field.tobytes() for field in fields)
        body = struct.pack("<II", len(lzf.compress(plain)), len(plain)) + lzf.compress(plain)
    header = (
        "# .PCD v.6\nVERSION .6\nFIELDS x y z _ i pair _\nSIZE 4 4 4 1 4 2 1\nTYPE F F F U F I U\n"
        f"COUNT 1 1 1 4 1 2 4\nWIDTH 20\nHEIGHT 3\nVIEWPOINT 1 2 3 1 0 0 0\nPOINTS 60\n"
        f"DATA {encoding}\n"
    )
    (tmp_path / "a.pcd").write_bytes(header.encode() + body)
    cloud = read_cloud("a.pcd")
    assert cloud.fields == ("x", "y", "z", "i", "pair")
    assert_equal(cloud.intensity, INTENSITY)
    assert_equal(cloud.field("pair"), pairs)

    write_cloud("b.pcd", cloud, CLASSES, label_map())
    written = pypcd4.PointCloud.from_path("b.pcd")
    assert (written.metadata.height, written.metadata.viewpoint[:3]) == (3, (1, 2, 3))
    assert_equal(written.numpy(["x", "y", "z", "pair__0001"]), np.c_[xyz, pairs[:, 1]])
    with pytest.warns(RuntimeWarning, match="withheld"):
        write_cloud("b.laz", cloud, CLASSES, label_map())
    las = laspy.read("b.laz")
    assert_equal(las.withheld, np.isnan(xyz[:, 0]))
    assert_equal(las["pair_1"], pairs[:, 1])


@pytest.mark.parametrize(
    ("dtype", "top", "expected"),
    [("u1", 9, 255), ("u2", 200, 255), ("u2", 3200, None), ("u2", 9000, 65535), ("f4", 200, None)],
)
def test_the_scale_of_intensity(dtype, top, expected):
    points = table(remission=np.linspace(0, top, COUNT).astype(dtype))
    assert read_cloud(save_pcd("a.pcd", points)).intensity_max == expected


# Writing


@pytest.mark.parametrize("target", OTHERS)
@pytest.mark.parametrize("source", SUFFIXES)
def test_any_format_is_labelled_and_coloured_as_any_other(source, target):
    write_cloud(f"b{target}", read_cloud(save(f"a{source}")), CLASSES, label_map())
    xyz, labels, colors, fields = load(f"b{target}")
    assert_close(xyz, XYZ, 4e-6)
    assert_equal(labels, RAW_IDS)
    assert_equal(colors, CLASS_COLORS)
    assert_equal(fields["intensity"], INTENSITY)


def test_survey_coordinates_keep_their_precision():
    cloud = read_cloud(save("a.ply", SURVEY))
    write_cloud("b.ply", cloud, CLASSES, label_map())
    write_cloud("b.laz", cloud, CLASSES, label_map())
    with pytest.warns(RuntimeWarning, match="doubles"):
        write_cloud("b.pcd", cloud, CLASSES, label_map())
    assert_equal(load("b.ply")[0], SURVEY)
    assert_equal(load("b.ply")[3]["scalar_label"], RAW_IDS)
    assert_equal(load("b.pcd")[0], SURVEY)
    assert_close(load("b.laz")[0], SURVEY, 1e-7)
    with pytest.raises(UsageError, match="too large for float32"):
        write_cloud("b.bin", cloud, CLASSES, label_map())


@pytest.mark.parametrize("target", OTHERS[:3])
@pytest.mark.parametrize("source", [".ply", ".pcd", ".laz"])
def test_a_file_keeps_its_own_labels_and_colours(source, target):
    if source == ".laz":
        las = make_las(XYZ.astype("f8"), point_format=7)
        las.red, las.green, las.blue = OWN_COLORS.T.astype("u2") * 257
        las.write("a.laz")
    elif source == ".ply":
        colors = dict(zip(RGB, OWN_COLORS.T, strict=True))
        save_ply("a.ply", table(classification=OWN_LABELS, **colors))
    else:
        rgb = pypcd4.PointCloud.encode_rgb(OWN_COLORS)
        save_pcd("a.pcd", table(classification=OWN_LABELS, rgb=rgb), "binary_compressed")
    cloud = read_cloud(f"a{source}")
    write_cloud(f"b{target}", cloud, CLASSES, label_map())
    fields = load(f"b{target}")[3]
    assert_equal(fields["original_classification"], OWN_LABELS)
    assert_equal(fields["original_green"] % np.uint16(256), OWN_COLORS[:, 1])
    assert_equal(read_cloud(f"b{target}").raw_ids, RAW_IDS)
    write_cloud(f"c{target}", cloud, CLASSES, label_map(), colors=False)
    assert_equal(load(f"c{target}")[2], OWN_COLORS)


@pytest.mark.parametrize(
    ("point_format", "suffix"),
    [*((number, ".las") for number in range(11)), (3, ".laz"), (8, ".laz")],
)
def test_las_keeps_every_field_and_record(point_format, suffix):
    version = ["1.1", "1.1", "1.2", "1.2", "1.3", "1.3", *["1.4"] * 5][point_format]
    las = make_las(version=version, point_format=point_format)
    las.add_extra_dim(
        laspy.ExtraBytesParams("height", "i2", scales=[0.1], offsets=[5], no_data=[9])
    )
    changed = {"classification", *RGB}
    kept = [name for name in las.point_format.dimension_names if name not in changed]
    for name in set(kept[3:]) - {"scanner_channel"}:
        las[name] = np.random.default_rng(len(name)).integers(0, 2, COUNT)
    las.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('LOCAL_CS["site"]'))
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("survey", 1, "notes", b"abc")])
    las.write(f"a{suffix}")
    cloud = read_cloud(f"a{suffix}")

    write_cloud(f"b{suffix}", cloud, CLASSES, label_map(second_id=31), colors=False)
    write_cloud(f"c{suffix}", cloud, CLASSES, label_map())
    same, larger = laspy.read(f"b{suffix}"), laspy.read(f"c{suffix}")
    assert (same.point_format.id, str(same.header.version)) == (point_format, version)
    assert_equal(same.classification, np.minimum(RAW_IDS, 31))
    assert_equal(larger.classification, RAW_IDS)
    for written in (same, larger):
        for name in kept:
            if name == "scan_angle_rank" and written is larger:
                assert_close(written.scan_angle * 0.006, las[name], 0.003)
            else:
                assert_equal(written[name], np.asarray(las[name]))
        assert_equal(written.xyz, las.xyz)
        assert written.vlrs.get("WktCoordinateSystemVlr")[0].string == 'LOCAL_CS["site"]'
        assert written.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0].no_data == [9]
        assert [x.record_data for x in written.evlrs or ()] == [b"abc"] * (version == "1.4")
    with pytest.warns(RuntimeWarning, match="coordinate system"):
        write_cloud("d.ply", cloud, CLASSES, label_map())


def test_an_old_las_with_accents_and_geotiff_keys(tmp_path):
    las = make_las(version="1.1", point_format=1)
    las.header.system_identifier = "g?o"
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "g?o", struct.pack("<4H", 1, 1, 0, 0)))
    las.write("a.las")
    data = bytearray((tmp_path / "a.las").read_bytes().replace(b"g?o", b"g\xe9o"))
    data[25] = 0  # version 1.0
    (tmp_path / "a.las").write_bytes(data)
    with pytest.warns(RuntimeWarning, match="GeoTIFF"):
        write_cloud("b.las", read_cloud("a.las"), CLASSES, label_map())
    assert (tmp_path / "b.las").read_bytes().count(b"g\xe9o") == 2
    assert laspy.read("b.las").vlrs.get("GeoKeyDirectoryVlr")


@pytest.mark.parametrize("source", [".ply", ".las"])
def test_ids_above_255_go_in_an_extra_field(source):
    with pytest.warns(RuntimeWarning, match="up to 255"):
        write_cloud("b.laz", read_cloud(save(f"a{source}")), CLASSES, label_map(second_id=259))
    assert_equal(laspy.read("b.laz").classification, np.resize([10, 0, 0], COUNT))
    cloud = read_cloud("b.laz")
    assert_equal(cloud.raw_ids, np.resize([10, 259, 0], COUNT))
    write_cloud("c.laz", cloud, CLASSES, label_map())
    assert_equal(read_cloud("c.laz").raw_ids, RAW_IDS)
    assert_equal(laspy.read("c.laz")["original_label"], cloud.raw_ids)


def test_fields_that_las_cannot_hold_in_its_own_become_extra_fields():
    points = table(intensity=INTENSITY / 255, gps_time=SURVEY[:, 0], user_data=XYZ[:, 0])
    write_cloud("b.las", read_cloud(save_ply("a.ply", points)), CLASSES, label_map())
    las = laspy.read("b.las")
    assert_equal(las.intensity, INTENSITY * 257)
    assert_equal(las["original_intensity"], points["intensity"])
    assert_equal(las.gps_time, points["gps_time"])
    assert_equal(las["original_user_data"], points["user_data"])


# Refusals


@pytest.mark.parametrize("suffix", OTHERS)
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / save(f"a{suffix}")
    data = path.read_bytes()
    for size in (0, 3, 100, len(data) // 2, len(data) - 30):
        path.write_bytes(data[:size])
        with pytest.raises(UsageError, match="cut short" if size else "is empty"):
            read_cloud(path)


@pytest.mark.parametrize("stated", [0, 40, 61, 900_000_000, 4_000_000_000])
@pytest.mark.parametrize(
    "kind",
    [
        "text.ply",
        "a.ply",
        "mesh.ply",
        "ascii.pcd",
        "binary.pcd",
        "binary_compressed.pcd",
        "1.las",
        "1.laz",
        "6.laz",
    ],
)
def test_a_header_that_lies_about_its_count_is_refused(tmp_path, kind, stated):
    path = tmp_path / kind
    if path.suffix in (".las", ".laz"):
        is_old = path.stem == "1"
        make_las(version="1.2" if is_old else "1.4", point_format=int(path.stem)).write(kind)
        data = bytearray(path.read_bytes())
        struct.pack_into("<I", data, 107 if is_old else 247, stated)
    else:
        points = table(intensity=np.zeros(COUNT, "f4"))
        if path.suffix == ".ply":
            save_ply(kind, points, after=[faces()] * (kind == "mesh.ply"), text=kind == "text.ply")
        else:
            save_pcd(kind, points, path.stem)
        data = path.read_bytes().replace(b" 60\n", b" %d\n" % stated, 2)
    path.write_bytes(data)
    with pytest.raises(UsageError, match={0: "no points", 4e9: "limit"}.get(stated, "damaged")):
        read_cloud(path)


@pytest.mark.parametrize("place", ["records", "extended records", "chunks", "layer"])
def test_a_huge_size_in_a_laz_file_is_refused_before_it_is_used(tmp_path, place):
    data = bytearray((tmp_path / save("a.laz")).read_bytes())
    (start,) = struct.unpack_from("<I", data, 96)
    (chunks,) = struct.unpack_from("<q", data, start)
    places = {"records": 100, "extended records": 243, "chunks": chunks + 4, "layer": start + 42}
    struct.pack_into("<I", data, places[place], 2**32 - 1)
    (tmp_path / "a.laz").write_bytes(data)
    with pytest.raises(UsageError, match="damaged"):
        read_cloud("a.laz")


def test_a_laz_file_whose_points_lie_far_outside_its_bounds_is_refused(tmp_path):
    data = bytearray((tmp_path / save("a.laz")).read_bytes())
    struct.pack_into("<6d", data, 179, *[0.1, 0] * 3)
    (tmp_path / "a.laz").write_bytes(data)
    with pytest.raises(UsageError, match=r"damaged.*apart"):
        read_cloud("a.laz")


def test_a_laz_file_may_be_one_huge_chunk(tmp_path):
    data = (tmp_path / save("a.laz")).read_bytes()
    usual, huge = struct.pack("<I", 50_000), struct.pack("<I", 4_000_000_000)
    assert data.count(usual) == 1
    (tmp_path / "a.laz").write_bytes(data.replace(usual, huge))
    assert_equal(read_cloud("a.laz").positions.astype("f4"), XYZ)


@pytest.mark.parametrize(
    ("suffix", "package"), [(".ply", "plyfile"), (".pcd", "pypcd4"), (".laz", "lazrs")]
)
def test_a_missing_library_is_named(monkeypatch, suffix, package):
    name = save(f"a{suffix}")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=rf'{package}.*pip install "\.\[clouds\]"'):
        read_cloud(name)


def test_a_failed_write_leaves_every_file_as_it_was(tmp_path):
    cloud = read_cloud(save("a.ply"))
    (tmp_path / "b.pcd").write_text("earlier")
    for name, classes, cause in [
        ("a.ply", CLASSES, "come from"),
        ("b.xyz", CLASSES, "End its name"),
        ("b.pcd", CLASSES[1:], "one integer class for each"),
        ("b.pcd", RAW_IDS, "holds 10"),
    ]:
        with pytest.raises(UsageError, match=cause):
            write_cloud(name, cloud, classes, label_map())
    save("a.ply", SURVEY)
    with pytest.raises(UsageError, match="has changed"):
        write_cloud("b.pcd", cloud, CLASSES, label_map())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ply", "b.pcd"]
    assert (tmp_path / "b.pcd").read_text() == "earlier"
