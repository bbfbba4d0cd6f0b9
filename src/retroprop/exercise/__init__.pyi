from .report import ExerciseReport as ExerciseReport
from .templates import template as template
from .templates import write as write
from .training import train as train
from .trials import check as check
