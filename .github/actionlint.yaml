self-hosted-runner:
  labels: [cuda, paddle-gpu, npu]
