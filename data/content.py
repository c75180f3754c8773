from .survey import text_key as text_key
