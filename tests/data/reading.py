from loopjax.data.documents import read_pieces, whole_documents
from loopjax.data.sources import find_sources


def read_documents(names, field="text", separator=None):
    return whole_documents(read_pieces(find_sources(names), field, separator))
