"""What the converter writes into a cross-encoder's GGUF for the engine, beyond llama.cpp's keys."""

#: What is added to a token's id to mark it as the document's. llama.cpp gives every token the
#: query's segment embedding, so the vocabulary is stored a second time with the document's.
DOCUMENT_OFFSET = "tokenweir.rerank.document_offset"
#: Whether the model's makers put its score through a sigmoid.
HAS_SIGMOID = "tokenweir.rerank.sigmoid"
