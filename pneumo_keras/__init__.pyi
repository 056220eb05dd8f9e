from .commands.compare import compare
from .commands.evaluate import evaluate
from .commands.export import export
from .commands.new import new
from .commands.predict import predict
from .commands.report import report
from .commands.reproduce import reproduce
from .commands.runs import runs
from .commands.splits import splits
from .commands.train import train

__all__ = ["compare", "evaluate", "export", "new", "predict", "report", "reproduce", "runs", "splits", "train"]
__version__: str
