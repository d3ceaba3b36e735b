# vLLM and SGLang put the card's name in a table's file name, with _ for spaces and slashes.
# These are the cards for which vLLM uses another name. `card` and `table` are regular expressions.
- {card: '\bH200\b', name: NVIDIA_H200, table: '^E='} # only its MoE tables
- {card: '\bMI300A\b', name: AMD_Instinct_MI300A}
- {card: '\bMI300X\b(?! HF)', name: AMD_Instinct_MI300X}
- {card: '\bMI300X ?HF\b', name: AMD_Instinct_MI300X_HF}
- {card: '\bMI308X\b', name: AMD_Instinct_MI308X}
- {card: '\bMI325X?\b', name: AMD_Instinct_MI325X}
- {card: '\bRX 7900 XTX\b', name: AMD_Radeon_RX7900XTX}
- {card: '\bRX 9070 XT\b', name: AMD_Radeon_RX9070XT}
- {card: '\b890M\b', name: AMD_Radeon_890M}
- {card: '\b8060S\b', name: AMD_Radeon_8060S}
- {card: '\bR9700\b', name: AMD_Radeon_R9700}
