format: jb-book
root: doc/index
chapters:
  - file: doc/start/index
    sections:
      - file: doc/start/install
      - file: doc/start/first-model
      - file: doc/start/how-tvm-works
  - file: doc/frontends/index
    sections:
      - file: doc/frontends/onnx
      - file: doc/frontends/pytorch
      - file: doc/frontends/shape-arithmetic
      - file: doc/frontends/multiple-io
      - file: doc/frontends/tracker
      - file: doc/frontends/wrong-import
  - file: doc/ops/index
    sections:
      - file: doc/ops/hardswish
      - file: doc/ops/resize-padding
      - file: doc/ops/custom-operator
  - file: doc/graph/index
    sections:
      - file: doc/graph/inference
      - file: doc/graph/writing-a-pass
      - file: doc/graph/fusion-layout
      - file: doc/graph/looking-inside
  - file: doc/quantization/index
    sections:
      - file: doc/quantization/arithmetic
      - file: doc/quantization/writing-the-pass
      - file: doc/quantization/calibration
      - file: doc/quantization/mobilenet
      - file: doc/quantization/without-data
      - file: doc/quantization/qdq
      - file: doc/quantization/bf16
  - file: doc/accelerators/index
    sections:
      - file: doc/accelerators/partition
      - file: doc/accelerators/backend
      - file: doc/accelerators/export
  - file: doc/kernels/index
    sections:
      - file: doc/kernels/measuring
      - file: doc/kernels/convolution
      - file: doc/kernels/integer-dot
      - file: doc/kernels/metaschedule
      - file: doc/kernels/network
      - file: doc/kernels/threads
      - file: doc/kernels/transformer
  - file: doc/yolo/index
    sections:
      - file: doc/yolo/preprocessing
      - file: doc/yolo/anatomy
      - file: doc/yolo/detection
      - file: doc/yolo/video
      - file: doc/yolo/scoring
      - file: doc/yolo/int8
      - file: doc/yolo/tasks
  - file: doc/deploy/index
    sections:
      - file: doc/deploy/your-model
      - file: doc/deploy/save-load
      - file: doc/deploy/variants
      - file: doc/deploy/small-install
      - file: doc/deploy/service
      - file: doc/deploy/cpp
      - file: doc/deploy/arm
      - file: doc/deploy/rpc
  - file: doc/reference/index
    sections:
      - file: doc/reference/from-relay
      - file: doc/reference/api
      - file: doc/reference/operators
      - file: doc/reference/speed
      - file: doc/reference/format
      - file: doc/reference/glossary
      - file: doc/reference/troubleshooting
      - file: doc/reference/limits
      - file: doc/reference/credits
