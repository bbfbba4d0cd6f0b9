from . import datasets as datasets
from . import minimum as minimum
from .contents import EXPERIMENTS as EXPERIMENTS
from .results import Result as Result
from .results import summary as summary
from .running import run as run
from .running import run_all as run_all
from .worked_step import mazur as mazur
