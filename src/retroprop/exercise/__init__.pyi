from .report import ExerciseReport as ExerciseReport
from .templates import template as template
from .templates import write as write
from .trials import check as check
from .training import train as train
