# Each column's name, as dashboards know it, with the quantity that fills it.

columns:
  flops: &flops
    statistics:
      step_time_ms: ms
      tflops_per_sec: tflops_per_sec
      tflops_per_sec_pre_device: tflops_per_sec_per_device # so spelt in existing dashboards
      MFU: share_of_peak
    dimensions: &flops_dimensions
      StepTime(median,ms): ms_p50
      Throughput(median,TFLOP/s/device): tflops_per_sec_per_device_p50
      TotalThroughput(median,TFLOP/s): tflops_per_sec_p50
      MFU: share_of_peak_p50
      total_flops: flops
  typed_flops:
    <<: *flops
    dimensions: {<<: *flops_dimensions, in_dtype: in_dtype, out_dtype: out_dtype}
  bytes:
    statistics:
      step_time_ms: ms
      Gbytes_per_sec: gbytes_per_sec
      Gbytes_per_sec_per_device: gbytes_per_sec
    dimensions:
      StepTime(median,ms): ms_p50
      Throughput(median,GBytes/s/device): gbytes_per_sec_p50
      TotalThroughput(median,GBytes/s): gbytes_per_sec_p50
      total_bytes: bytes
  collective:
    statistics:
      step_time_ms: ms
      achieved_bw (GB/s): gbytes_per_sec
      ici_time_ms: ici ms # these four, where the case has that network
      ici_bandwidth_gbyte_s: ici gbytes_per_sec
      dcn_time_ms: dcn ms
      dcn_bandwidth_gbyte_s: dcn gbytes_per_sec
    dimensions:
      iteration: matrix_dim
      op_type: op_type
      replica_group_type: group_type
      rank: group_size
      input_num_elements: input_elements
      matrix_shape: shape
      transferred_data (GB): gbytes
      dtype_bytes: dtype_bytes
      hlo_input_shape: hlo_input
      hlo_output_shape: hlo_output
      hlo_replica_groups: hlo_groups
  point_to_point:
    metrics: {runtime_ms (ms): ms_max, achieved_bw (GB/s): gbytes_per_sec_min}
    dimensions: {tensor_size_gbytes: gbytes}
  copy:
    statistics: {time_ms: ms, bw_gbyte_sec: gbytes_per_sec}
    dimensions: {tensor_size_gbytes: gbytes}
  host_transfer:
    statistics: {H2D_bw (GiB/s): upload gibytes_per_sec, D2H_bw (GiB/s): download gibytes_per_sec}
  matmul:
    statistics: {time_ms: ms, tflops_per_sec: tflops_per_sec}
    dimensions: {total_flops: flops}
  matmul_and_traffic:
    statistics:
      {time_ms: ms, tflops_per_sec: tflops_per_sec, data_transfer_gbyte_sec: gbytes_per_sec}
    dimensions: {total_flops: flops, total_gigabytes_transferred: gbytes}
  convolution:
    statistics: {time_ms: ms, gflops_per_sec: gflops_per_sec}
    dimensions: {total_flops: flops}
  time:
    statistics: {time_ms: ms}

  # Of the current dialect, whose rates come from the mean time.
  mean_flops:
    metrics:
      <<: &times
        {p50_ms: ms_p50, p90_ms: ms_p90, avg_ms: ms_avg, std_ms: ms_deviation, KET_ms: ms_avg,
         actual_runs: ms_num_runs, intensity: intensity}
      throughput: mean_tflops_per_sec
      tflops_per_sec: mean_tflops_per_sec
      total_flops: flops
      roofline_tflops_limit: roof_tflops
      peak_bw_at_size_gb_s: peak_gbytes_per_sec
      roofline_efficiency: percent_of_roof
  mean_bytes:
    metrics:
      <<: &bandwidth
        {<<: *times, throughput: mean_gbytes_per_sec, bandwidth_gb_s: mean_gbytes_per_sec}
      total_bytes_mb: mbytes
      peak_bw_at_size_gb_s: peak_gbytes_per_sec
      bw_efficiency: percent_of_bandwidth
  mean_collective:
    metrics: {<<: *bandwidth, shard_size_mb: shard_mbytes, local_size_mb: input_mbytes}
    dimensions: {rank: group_size}
  mean_host_transfer: # in GiB/s, whatever the name says
    metrics:
      <<: *times
      throughput: mean_gibytes_per_sec
      bandwidth_gb_s: mean_gibytes_per_sec
      total_bytes_mib: mibytes
  mean_pairs:
    metrics: {<<: *bandwidth, total_bytes_mb: mbytes}
    dimensions: {slowest_pair: slowest_step, bandwidth_gb_s_by_pair: mean_gbytes_per_sec_by_step}
