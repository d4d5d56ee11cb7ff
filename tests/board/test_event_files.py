"""The reader that follows a long run's event files."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from lightning_guard.board.event_files import EventFiles


def steps(files):
    return [point.step for point in files.read().get("val_loss", [])]


def test_it_goes_on_after_a_cut_off_event_and_forgets_a_deleted_file():
    with SummaryWriter("run") as writer:
        for step in range(3):
            writer.add_scalar("val_loss", 1.0, step)
    (path,) = Path("run").iterdir()
    content, files = path.read_bytes(), EventFiles("run")
    path.write_bytes(content[:-5])
    assert steps(files) == [0, 1]
    path.write_bytes(content)
    assert steps(files) == [0, 1, 2]
    path.unlink()
    assert steps(files) == []
