from .folder import ImageFolder as ImageFolder
from .published import PublishedImages as PublishedImages
from .synthetic import Synthetic as Synthetic
