"""What a model learns: losses and the values logged beside them."""

from .language import CausalLM as causal_lm
from .language import Seq2Seq as seq2seq
from .supervised import Binary as binary
from .supervised import Classification as classification
from .supervised import Regression as regression
from .user_losses import ModelLoss as model_loss

# Stored configs name the tasks by these paths.
__all__ = ["binary", "causal_lm", "classification", "model_loss", "regression", "seq2seq"]
