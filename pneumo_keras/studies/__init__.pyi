from .discovery import find_current_study as find_current_study
from .discovery import find_study as find_study
from .discovery import list_studies as list_studies
from .parameters import parse_flag as parse_flag
from .parameters import parse_numbers as parse_numbers
from .parameters import validate_parameters as validate_parameters
from .report import Report as Report
from .results import Results as Results
