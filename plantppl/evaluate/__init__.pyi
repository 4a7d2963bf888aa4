from .calibration import coverage as coverage
from .calibration import reliability as reliability
from .topics import choose_topics as choose_topics
from .topics import coherence as coherence
from .topics import perplexity as perplexity
from .validate import cross_validate as cross_validate
from .validate import held_out_predictions as held_out_predictions
from .validate import score as score
