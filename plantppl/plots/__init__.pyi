from .segmentation import overlays as overlays
from .stages import onsets as onsets
from .stages import stage_probabilities as stage_probabilities
from .state_space import series as series
from .topics import progress_curves as progress_curves
from .topics import topic_maps as topic_maps
from .topics import topic_spectra as topic_spectra
from .topics import word_clouds as word_clouds
