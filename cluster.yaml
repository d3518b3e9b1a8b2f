# An autoscaling Ray cluster on AWS, for mobula. See docs/clusters.md.
#
# Before the first start, replace the two ids marked REPLACE. Then, in a checkout of mobula:
#
#   pip install . build boto3 && python -m build --wheel      # the nodes install the wheel in ./dist
#   ray up cluster.yaml
#   ray rsync-up cluster.yaml my-project/ /data/my-project/
#   ray attach cluster.yaml                                   # a shell on the head
#   export OPENAI_API_KEY=...; mobula run /data/my-project/job.yaml
#
# API keys do not belong in this file: Ray copies it to the head, and its commands run on every node.

cluster_name: mobula

# `ray up` makes ~/.ray/auth_token if you have none, and gives it to every node.
auth_mode: token

max_workers: 12
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # the volume's zone
  cache_stopped_nodes: false # terminate spare nodes, with whatever copies of checkouts they hold

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # The head holds the workspace, the journal and each run's supervisor. With no CPUs, it hosts only the sessions
  # that no other node can: here, RESTRICTED ones.
  head:
    resources: {CPU: 0}
    node_config: &machine
      InstanceType: m6i.xlarge
      ImageId: ami-REPLACE # Ubuntu 24.04 for amd64, in your region
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, Encrypted: true}

  # A node hosts only sessions whose classification_ceiling is at or below its label.
  confidential:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4}
    labels: {mobula/ceiling: CONFIDENTIAL}
    node_config: *machine

  # Losing a node loses no committed step, so spot instances are fine.
  public:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4}
    labels: {mobula/ceiling: PUBLIC}
    node_config:
      <<: *machine
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/dist: ./dist

# On every node. Add what your Python tools import, and what the shell needs in a worktree fleet.
setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update && sudo apt-get install -y bubblewrap git python3-venv
  # bubblewrap needs user namespaces, which Ubuntu restricts.
  - echo kernel.apparmor_restrict_unprivileged_userns=0 | sudo tee /etc/sysctl.d/60-mobula.conf && sudo sysctl --system
  - python3 -m venv ~/venv && ~/venv/bin/pip install ~/dist/mobula_agents-*.whl 'ray[default]' boto3
  # The line above keeps an earlier build that has the same version.
  - ~/venv/bin/pip install --force-reinstall --no-deps ~/dist/mobula_agents-*.whl
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc

# /data is an EBS volume that you create once, so it outlives the head: a new head attaches it, and `mobula resume`
# goes on. Keep workspaces on it too. The journal is SQLite in WAL mode, which must not be on NFS or EFS.
head_setup_commands:
  - |
    set -e
    volume=vol-REPLACE
    device=/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol${volume#vol-}
    if [ ! -e $device ]; then
      python -c 'import boto3, sys; boto3.client("ec2", "us-west-2").attach_volume(
        Device="/dev/sdf", VolumeId=sys.argv[1], InstanceId=sys.argv[2])' $volume $(cat /var/lib/cloud/data/instance-id)
      timeout 120 sh -c "until [ -e $device ]; do sleep 1; done"
    fi
    sudo blkid -p $device || sudo mkfs.ext4 $device
    mountpoint -q /data || sudo mount --mkdir $device /data
    sudo chown ubuntu /data
  - grep -q MOBULA_HOME ~/.bashrc || echo 'export MOBULA_HOME=/data/mobula RAY_ADDRESS=auto' >> ~/.bashrc

# The dashboard stays on the head's loopback. `ray dashboard cluster.yaml` forwards it, for `ray job submit`.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
