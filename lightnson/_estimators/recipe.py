"""A member's settings, and the network that they describe."""

from dataclasses import dataclass

from lightnson._head.settings import HeadSettings
from lightnson.nn._convolution import GridEncoder
from lightnson.nn._features import Features
from lightnson.nn._layers import DenseLayers, Encoder
from lightnson.nn._periodic import Periodic


@dataclass(frozen=True)
class Recipe(HeadSettings):
    """A member's settings, with nothing left as "auto": its head's, its network's and AdamW's."""

    start: str = "linear"  # or "kernel", from the Gaussian process
    graph: str = "learned"  # or "coarse_to_fine", a named graph, or "given" by the user
    max_parents: int = 4
    hidden: tuple[int, ...] = (128, 128, 128)
    least_relevance: float = 0.0  # of an input that it reads, as a share of the highest
    periodic: float = 0.0  # the embeddings' fastest starting frequency; 0 for no embeddings
    channels: int = 0  # of the convolutions over the input grid; 0 for none
    dilations: tuple[int, ...] = ()  # one for each of their residual layers
    dropout: float = 0.0
    learning_rate: float = 0.012
    bias_rate: float = 4.0  # a factor on that rate, for the parameters' constant parts
    weight_decay: float = 0.1
    batch_size: int = 128
    max_epochs: int = 100
    patience: int = 10

    def _embedding(self, n_graded: int) -> Periodic | None:
        embeds = self.periodic and n_graded and self.hidden
        return Periodic(n_graded, self.periodic) if embeds else None

    def mlp(self, n_features: int, n_graded: int) -> DenseLayers:
        """Return the MLP for so many features, whose first `n_graded` can be embedded."""
        return DenseLayers(n_features, self.hidden, self._embedding(n_graded))

    def encoder(self, features: Features) -> Encoder:
        """Return the network for these features."""
        if not self.channels:
            return self.mlp(features.size, features.n_graded)
        cells, others = features.on_and_off_grid()
        embedding = self._embedding(features.n_graded)
        return GridEncoder(cells, others, self.channels, self.dilations, self.hidden, embedding)
