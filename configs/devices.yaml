# How cards are found and pinned. In a variable's value, {ids} names the job's cards, and {places}
# counts them from 0; null removes the variable.
# Tools run without the `visible` variables, so they list every card.

vendors:
  cuda:
    model: NVIDIA GPU
    aliases: [nvidia]
    # Each list narrows the cards that the one before left. Its first variable that is set counts.
    visible: [[CUDA_VISIBLE_DEVICES]]
    pins: {CUDA_VISIBLE_DEVICES: "{ids}"}
    # nvidia-smi numbers cards by bus address, and CUDA by speed unless told otherwise. UUIDs are
    # used only where the user's own variable has them, since vLLM before 0.24 stops at one.
    bus_order: {CUDA_DEVICE_ORDER: PCI_BUS_ID}
    own_locks: true  # under Slurm, each job's first card is number 0
    tools:
      - command: >-
          nvidia-smi --query-gpu=index,uuid,name,utilization.gpu,memory.used,memory.total
          --format=csv,noheader,nounits
        columns: [index, serial, model, load, memory_used, memory_total]
        memory_unit: 1048576

  rocm:
    model: AMD GPU
    aliases: [amd, hip]
    visible: [[ROCR_VISIBLE_DEVICES], [HIP_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]]
    # HIP's numbers count within ROCR's cards.
    pins:
      ROCR_VISIBLE_DEVICES: "{ids}"
      HIP_VISIBLE_DEVICES: "{places}"
      CUDA_VISIBLE_DEVICES: "{places}"
    pinned_by_serial: true
    topology: /sys/class/kfd/kfd/topology/nodes/[0-9]*/properties
    own_locks: true
    serial_as: "GPU-{:016x}"
    tools:  # the first that answers is used
      - command: >-
          rocm-smi --showproductname --showuniqueid --showbus --showuse --showmeminfo vram --json
        fields:  # paths into each card's JSON object, in any letter case
          index: key  # the object's own key: card0
          model: Card Series
          serial: Unique ID
          address: PCI Bus
          load: GPU use (%)
          memory_used: VRAM Total Used Memory (B)
          memory_total: VRAM Total Memory (B)
      - command: amd-smi metric --usage --mem-usage --json
        cards_under: gpu_data  # older releases print the bare list
        fields:
          index: gpu
          load: usage.gfx_activity.value
          memory_used: mem_usage.used_vram.value
          memory_total: mem_usage.total_vram.value
        memory_unit: 1048576
        more:
          command: amd-smi static --asic --bus --json
          cards_under: gpu_data
          fields: {index: gpu, model: asic.market_name, serial: asic.asic_serial, address: bus.bdf}

  tt:
    model: Tenstorrent
    aliases: [tenstorrent]
    visible: [[TT_VISIBLE_DEVICES]]
    pins: {TT_VISIBLE_DEVICES: "{ids}"}
    pinned_by_serial: true  # which is its bus address
    by_address: true  # a word such as 0000:c names every card that has it in its bus address
    nodes: /dev/tenstorrent/[0-9]*  # tt-smi often lives in an environment of its own
    node_address: /sys/class/tenstorrent/tenstorrent!{node}/device  # a link, to the bus address
    tools:
      # With no index, cards are numbered by bus, as the runtime numbers them. An n300's second
      # chip has no bus address, and comes with the first.
      - command: tt-smi -s
        timeout: 20
        reports_load: false  # so one answer serves a whole console session
        cards_under: device_info
        fields: {serial: board_info.bus_id, model: board_info.board_type}

# What gives a TPU host away, so that its CPU is not measured in the TPU's place.
tpu:
  variables: {PJRT_DEVICE: TPU, JAX_PLATFORMS: tpu.*, TPU_ACCELERATOR_TYPE: .+, TPU_WORKER_ID: .+}
  bus: /sys/bus/pci/devices
  chips: ["0x1ae0:0x0027", "0x1ae0:0x0056", "0x1ae0:0x005e", "0x1ae0:0x0062", "0x1ae0:0x0063",
          "0x1ae0:0x006f", "0x1ae0:0x0076"]

# `tt-smi -r 2` counts within these, so a command that is given the host's numbers runs without.
renumbering: [TT_VISIBLE_DEVICES]

cpu_pins: {CUDA_VISIBLE_DEVICES: "", HIP_VISIBLE_DEVICES: "-1"}

# Plain numbers on a host with no cards and no vendor's tool.
stand_in_pins:
  CUDA_VISIBLE_DEVICES: "{ids}"
  HIP_VISIBLE_DEVICES: "{ids}"
  TT_VISIBLE_DEVICES: "{ids}"

# What a slot is on a Ray cluster. With no --devices, the first that the cluster has.
ray:
  - {resource: GPU, aliases: [cuda, nvidia, rocm, amd]}  # Ray pins these itself
  - resource: TPU
    units: 4  # one host's chips
    pins: {PJRT_DEVICE: TPU, XLA_IR_DEBUG: "1", XLA_HLO_DEBUG: "1"}
  - {resource: TTNPU, aliases: [tt, tenstorrent], pins: {TT_VISIBLE_DEVICES: "{ids}"}}
  - {resource: CPU, pins: {CUDA_VISIBLE_DEVICES: "", HIP_VISIBLE_DEVICES: "-1"}}
