self-hosted-runner:
  labels: [gaudi, cards-1, cards-4, cards-8]
config-variables: [GAUDI_IMAGE, GAUDI_TIER]
