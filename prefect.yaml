# The deployments that `make serve` registers. docs/deployment.md says how to use another server.
# Paths are relative to this directory, and `--param NAME=VALUE` overrides any parameter.
name: vidground

definitions:
  common: &common
    work_pool:
      name: vidground
      job_variables:
        env:
          DO_NOT_TRACK: "1"
          PYTHONSAFEPATH: "1" # Prefect runs a script from a directory that has a storage.py

deployments:
  - name: sample
    <<: *common
    description: Three short generated videos and their sentences.
    entrypoint: vidground.flows.extract:extract
    parameters:
      store: features.zarr

  - name: youmakeup
    <<: *common
    description: The YouMakeup features, from the videos and annotations in data/youmakeup.
    entrypoint: vidground.flows.extract:extract
    parameters:
      recipe: youmakeup
      videos: data/youmakeup/videos
      annotations: data/youmakeup/annotations
      store: data/youmakeup/features.zarr

  - name: charades-sta
    <<: *common
    description: The Charades-STA features, from the videos and annotations in data/charades-sta.
    entrypoint: vidground.flows.extract:extract
    parameters:
      recipe: charades-sta
      videos: data/charades-sta/videos
      annotations: data/charades-sta/annotations
      store: data/charades-sta/features.zarr

  - name: youmakeup
    <<: *common
    description: DPTMO on the features that extract/youmakeup stored.
    entrypoint: vidground.flows.train:train
    parameters:
      model: dptmo
      store: data/youmakeup/features.zarr
      train: data/youmakeup/annotations/steps.json
      val: data/youmakeup/annotations/dev_step.json
      out: runs/youmakeup

  - name: sample
    <<: *common
    description: A training smoke test on the features of extract/sample, validated on the same videos.
    entrypoint: vidground.flows.train:train
    parameters:
      model: mmn
      preset: small
      settings: { epochs: 3 }
      video_features: siglip
      store: features.zarr
      train: sample/annotations.json
      val: sample/annotations.json
      out: runs/sample
