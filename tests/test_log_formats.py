"""read_log's file formats, column names, errors and limits, and the layout of a log directory."""

import sys

import numpy as np
import pandas as pd
import pytest

from fe_fast.data.logs import LogError, find_runs, read_log

UNIX_TIME = 1_700_000_000
INDICES = np.arange(20)
TABLE = pd.DataFrame({"time": INDICES / 10, "x": INDICES**2 / 4, "cmd_u": INDICES / -2})
TEXT = TABLE.to_csv(index=False, lineterminator="\n")
NANOSECONDS = UNIX_TIME * 10**9 + INDICES * 10**8
DATES = pd.to_datetime(NANOSECONDS, utc=True)


def assert_matches_table(run, start=0):
    states, times, controls = run
    assert np.array_equal(states[:, 0], TABLE["x"])
    assert np.array_equal(controls[:, 0], TABLE["cmd_u"])
    np.testing.assert_allclose(times - start, TABLE["time"], atol=1e-6, rtol=0)


def write_text(path, text=TEXT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


TEXT_FORMS = {
    "byte-order mark": "\ufeff" + TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": "# " + TEXT.replace(",", "  "),
    "padded": TEXT.replace(",", " , "),
    "decimal comma": TEXT.replace(",", ";").replace(".", ","),
    "preamble": '\nRobot 7, "left" arm\nTime,12:00\n\n' + TEXT,
    "blank rows": TEXT.replace("\n0.5", "\n\n   \n,,\n0.5"),
    "trailing delimiter": TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
    "header case": TEXT.replace("time,x,cmd_u", "%Time, X ,Cmd U"),
    "truncated last line": TEXT + "2.0,10",
    "truncated exponent": TEXT + "2.0,1e",
    "quoted": TABLE.assign(note="a,\nb").to_csv(quoting=1),
    "exact match first": TABLE.assign(Time=0, X=0).iloc[:, ::-1].to_csv(),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_forms(tmp_path, form):
    assert_matches_table(read_log(write_text(tmp_path / "log.csv", TEXT_FORMS[form]), "x", "cmd_u"))


@pytest.mark.parametrize("name", ["log.CSV", "log.csv.gz", "log.CSV.GZ", "log.tsv.bz2", "log.csv.xz", "log.csv.zip"])
def test_suffixes(tmp_path, name):
    TABLE.to_csv(tmp_path / name)
    assert_matches_table(read_log(tmp_path, "x", "cmd_u"))


@pytest.mark.parametrize(
    ("columns", "options", "start"),
    [
        *[({"time": NANOSECONDS // divisor}, {}, UNIX_TIME) for divisor in (1, 10**3, 10**6)],
        ({"time": [date.isoformat() for date in DATES.tz_convert("+02:00")]}, {}, UNIX_TIME),
        ({"time": DATES.tz_localize(None)}, {}, UNIX_TIME),
        ({"time": [f"01:00:{index / 10:04.1f}" for index in INDICES]}, {}, 3600),
        *[
            (
                {"header.stamp.sec": NANOSECONDS // 10**9, "header.stamp.nanosec": NANOSECONDS % 10**9},
                options,
                UNIX_TIME,
            )
            for options in ({}, {"time": "stamp"}, {"time": "sec"})
        ],
        ({"t [ms]": 100 * INDICES}, {"time": ["stamp", "t [ms]"]}, 0),
        ({"time": 100_000 * INDICES}, {"time_unit": "us"}, 0),
    ],
)
def test_time_forms(tmp_path, columns, options, start):
    TABLE.drop(columns="time").assign(**columns).to_csv(tmp_path / "log.csv")
    assert_matches_table(read_log(tmp_path / "log.csv", "x", "cmd_u", **options), start)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("time,x,cmd_u\n", "no row has both a time and a value"),
        ("time,x,cmd_u\n0,1,2\n", "only one time"),
        (TEXT.replace("cmd_u", "u"), r"no column 'cmd_u' in .*'time', 'x', 'u'"),
        (TEXT.replace("time", "t"), "no time column 'time'.*time="),
        (TEXT.replace("cmd_u", "x"), "ambiguous.*rename"),
        (TEXT.replace("0.3,2.25", "\n0.3,#REF!"), "line 6: column 'x' holds '#REF!'"),
        (TEXT.replace("0.3,2.25", "0.3,2,25"), "line 5: more fields"),
        ("Title\n" + TEXT.replace("0.3,2.25", "0,3,2,25"), "line 6: more fields"),
        (TEXT.replace("0.0,0.0", "0,0,0,0"), "line 2: more fields"),
        (TEXT.replace("\n", "\ns,m,V\n", 1), "line 2: column 'time' holds 's'"),
        (TEXT + "Total,1,2\n", "line 22: column 'time' holds 'Total'"),
        (TEXT_FORMS["decimal comma"].replace("2,25", "2.250", 1), "line 5: column 'x' holds '2.250'"),
        (TEXT_FORMS["quoted"].replace('"2.25"', '"?"'), "line 8: column 'x'"),
        (TABLE.assign(time="01/02/2024 10:00:00").to_csv(), "line 2.*ISO 8601"),
        (TABLE.assign(time=10 * INDICES).to_csv(), "ambiguous; pass time_unit"),
        (TABLE.assign(time=2 * 10**9 + 4000 * INDICES).to_csv(), "ambiguous; pass time_unit"),
        (TABLE.assign(time=45000 + INDICES / 86400).to_csv(), "serial dates"),
    ],
    ids=lambda value: value[-24:],
)
def test_errors_name_file_and_cause(tmp_path, text, message):
    with pytest.raises(LogError, match=message) as error:
        read_log(write_text(tmp_path / "log.csv", text), "x", "cmd_u")
    assert "log.csv" in str(error.value)


def test_truncated_value_is_not_read(tmp_path):
    run = read_log(write_text(tmp_path / "log.csv", TEXT + "2.0,10"), "x")
    assert np.array_equal(run.states[:, 0], TABLE["x"])
    assert read_log(write_text(tmp_path / "log.csv", TEXT + "2.0,10,\n"), "x").states[-1, 0] == 10


def test_rows_are_numbered_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("fe_fast.data.logs.text.CHUNK_CELL_COUNT", 12)
    assert_matches_table(read_log(write_text(tmp_path / "log.csv"), "x", "cmd_u"))
    for fields, cause in [("?", "column 'x'"), ("1,6,0", "more fields")]:
        with pytest.raises(LogError, match=f"line 10: {cause}"):
            read_log(write_text(tmp_path / "log.csv", TEXT.replace("16.0", fields)), "x")


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet", "log.bag", "log.mcap"])
def test_corrupt_file(tmp_path, name):
    with pytest.raises(LogError, match=f"{name}: cannot be read as"):
        read_log(write_text(tmp_path / name), "x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dt": 0}, "dt must be a positive"),
        ({"dt": 1e-12}, "below the limit"),
        ({"dt": 100}, "no step of dt=100"),
        ({"max_gap": np.nan}, "max_gap must be a positive"),
        ({"time_unit": "min"}, "time_unit must be"),
        ({"angles": ["y"]}, "angles must hold"),
        ({"controls": "X"}, "2 times"),
    ],
)
def test_invalid_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(write_text(tmp_path / "log.csv"), "x", **options)


def test_size_limits(tmp_path, monkeypatch):
    path = write_text(tmp_path / "log.csv")
    monkeypatch.setattr("fe_fast.data.logs.tables.MAX_VALUE_COUNT", 50)
    with pytest.raises(LogError, match="20 rows of 3 columns exceed the limit of 50 values; split"):
        read_log(path, "x", "cmd_u")
    with pytest.raises(LogError, match=r"191 rows of 2 columns .* larger dt"):
        read_log(path, "x", dt=0.01)
    monkeypatch.setattr("fe_fast.data.logs.text.MAX_FILE_BYTES", 100)
    with pytest.raises(LogError, match="bytes exceed the limit of 100"):
        read_log(path, "x")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("log.csv", "pandas", "logs"),
        ("log.parquet", "pyarrow.parquet", "parquet"),
        ("log.bag", "rosbags.highlevel", "ros"),
    ],
)
def test_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'fe-fast\[{extra}\]'"):
        read_log(write_text(tmp_path / name), "x")


def test_name_in_two_files_needs_qualifier(tmp_path):
    TABLE[["time", "x"]].to_csv(tmp_path / "odom.csv.gz")
    TABLE[["time"]].assign(x=TABLE["cmd_u"]).to_csv(tmp_path / "cmd.csv")
    with pytest.raises(LogError, match=r"cmd\.csv:x, .*odom\.csv\.gz:x; qualify it"):
        read_log(tmp_path, "x")
    assert_matches_table(read_log(tmp_path, "odom:x", "cmd.csv:x"))


def test_parquet_with_time_index_and_struct(tmp_path):
    table = TABLE.assign(time=DATES, pose=[{"x": x} for x in TABLE["x"]]).drop(columns="x")
    table.set_index("time").to_parquet(tmp_path / "log.PARQUET")
    assert_matches_table(read_log(tmp_path, "pose.x", "cmd_u"), UNIX_TIME)


def test_float32_unix_times_are_an_error(tmp_path):
    TABLE.assign(time=np.float32(UNIX_TIME + 20 * INDICES)).to_parquet(tmp_path / "log.parquet")
    with pytest.raises(LogError, match="float32"):
        read_log(tmp_path, "x")


def write_bag(path, storage):
    """Writes joint states with header stamps that are 1 s before their arrival, and commands without a header."""
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_typestore

    is_ros1 = storage == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    joint_type, twist_type = "sensor_msgs/msg/JointState", "geometry_msgs/msg/Twist"
    vector = store.types["geometry_msgs/msg/Vector3"]
    if is_ros1:
        writer = rosbag1.Writer(path)
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    with writer:
        joints = writer.add_connection("/arm/joints", joint_type, typestore=store)
        commands = writer.add_connection("/cmd_vel", twist_type, typestore=store)
        writer.add_connection("/unused", twist_type, typestore=store)
        for stamp, x, u in zip(NANOSECONDS.tolist(), TABLE["x"], TABLE["cmd_u"], strict=True):
            time = store.types["builtin_interfaces/msg/Time"](*divmod(stamp - 10**9, 10**9))
            header = store.types["std_msgs/msg/Header"](*[0] * is_ros1, time, "base")
            state = store.types[joint_type](header, ["a", "b"], np.array([0, x]), np.zeros(0), np.zeros(0))
            writer.write(joints, stamp, serialize(state, joint_type))
            twist = store.types[twist_type](vector(u, 0, 0), vector(0, 0, 0))
            writer.write(commands, stamp, serialize(twist, twist_type))


@pytest.mark.parametrize(("name", "storage"), [("a.bag", "ros1"), ("a.BAG", "ros1"), ("a", "SQLITE3"), ("a", "MCAP")])
def test_bags(tmp_path, name, storage):
    path = tmp_path / "robot" / name
    path.parent.mkdir()
    write_bag(path, storage)
    assert_matches_table(read_log(path, "/arm/joints.position[1]", "linear.x"), UNIX_TIME)
    assert read_log(path, "position[1]", time="header.stamp").times[0] == UNIX_TIME - 1
    assert find_runs(tmp_path, "position[1]", "cmd_vel.linear.x") == {"robot": [[path]]}
    with pytest.raises(LogError, match=r"/cmd_vel\.linear\.x, .*/cmd_vel\.angular\.x; use the exact"):
        read_log(path, "x")
    for storage_file in [*path.glob("*.db3"), *path.glob("*.mcap")]:
        assert_matches_table(read_log(storage_file, "position[1]", "linear.x"), UNIX_TIME)


def write_split_run(directory, prefix=""):
    return [
        write_text(directory / f"{prefix}cmd.csv", TABLE[["time", "cmd_u"]].to_csv()),
        write_text(directory / f"{prefix}odom.csv", TABLE[["time", "x"]].to_csv()),
    ]


def test_find_runs_layouts(tmp_path):
    expected = {
        "files": [[write_text(tmp_path / "files" / name)] for name in ("1.csv", "2.CSV")],
        "nested": [write_split_run(tmp_path / "nested" / name) for name in ("1", "2")],
        "split": [write_split_run(tmp_path / "split")],
    }
    for name in (".git/a.csv", "files/._1.csv", "files/notes.md", "figures/a.png", "README.md"):
        write_text(tmp_path / name)
    for name in ("split/battery.csv", "summary.csv"):
        write_text(tmp_path / name, "time,voltage\n0,12\n")
    assert find_runs(tmp_path, "x", "cmd_u") == expected


def test_find_runs_errors(tmp_path):
    with pytest.raises(LogError, match="no subdirectory holds"):
        find_runs(tmp_path, "x")
    write_split_run(tmp_path / "robot", "1_")
    with pytest.raises(LogError, match=r"no column 'y' in .*1_odom\.csv"):
        find_runs(tmp_path, "y")
    with pytest.raises(LogError, match=r"no column 'y' in .*1_odom\.csv"):
        find_runs(tmp_path, ["x", "y"])
    write_split_run(tmp_path / "robot", "2_")
    with pytest.raises(LogError, match=r"ambiguous.*its own subdirectory"):
        find_runs(tmp_path, "x", "cmd_u")
    write_text(tmp_path / "a.csv")
    with pytest.raises(LogError, match=r"a\.csv belongs to no system"):
        find_runs(tmp_path, "x")
