# `make run` serves this file. docs/configuration.md lists every key, and docs/debugging.md
# shows how to have your editor complete and check them.
listen:
  host: 127.0.0.1
  port: 8000

backends:
  # `model` runs a model here: a GGUF file, hf:OWNER/REPO:Q4_K_M, a huggingface.co link, or a
  # safetensors repo or folder of Llama or Granite, which is converted once.
  local:
    model: hf:ibm-granite/granite-4.0-350m
    gpu_layers: auto # every layer on the GPU, if the build has one

  # `url` forwards to a server that you already have. With more than one backend, a request goes
  # to the one that has the name, or lists the model, that it asks for.
  # cluster:
  #   url: http://localhost:8001/v1
  #   api_key: ${CLUSTER_KEY}

# Requests pass through these from the top, and replies from the bottom. See docs/built-ins.md.
plugins:
  - validate
  - merge_nvext
  # By default a request has to ask for the comments, since a few clients fail on any comment.
  - metric_comments: {when: always}
  - trim_empty
  - filter_fields
  - translate_dialect
