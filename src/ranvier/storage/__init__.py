"""The one file format: a tree of tensors and JSON, in safetensors."""

from ranvier.storage.atomic import remove_leftovers as remove_leftovers
from ranvier.storage.atomic import write_atomically as write_atomically
from ranvier.storage.errors import DamagedFileError as DamagedFileError
from ranvier.storage.errors import FileError as FileError
from ranvier.storage.errors import UnknownClassError as UnknownClassError
from ranvier.storage.errors import interpreting as interpreting
from ranvier.storage.files import examine as examine
from ranvier.storage.files import load as load
from ranvier.storage.files import read as read
from ranvier.storage.files import save as save
from ranvier.storage.files import write as write
