#!/usr/bin/env bash
# A real Kubernetes cluster for integration tests: no Docker, no registry, no route out.
# Needs root, Debian 12 (apt lists present), cgroup v1 or hybrid, micromamba, openssl, python3,
# iproute2, nftables and libseccomp2. Programs are unpacked into DIR; none is installed system-wide.
#
#   kubernetes-testbed.sh install DIR             fetch the programs (up does this when needed)
#   kubernetes-testbed.sh up DIR [SHARED_DIR...]  start an empty cluster of node1; every container sees
#                                                 each SHARED_DIR read-only at the same path
#   kubernetes-testbed.sh add DIR N               add nodeN, for N from 2 to 9
#   kubernetes-testbed.sh lose DIR N              end nodeN without a word, as a power cut does
#   kubernetes-testbed.sh run DIR COMMAND...      run in the cluster's network, KUBECONFIG and PATH set
#   kubernetes-testbed.sh image DIR NAME ROOTFS   import a directory tree as an image, on node1
#   kubernetes-testbed.sh down DIR                stop everything; keeps the programs and DIR/log
#
# Images made by up: testbed.invalid/busybox:1; testbed.invalid/host:1, which has the host's /usr,
# read-only, and a working sshd; and testbed.invalid/shoal:1, the same with $SHOAL_BIN on its PATH.
# Each node has its own namespaces, containerd, kubelet and kube-proxy. node1 also has the control
# plane, and routes between the others. /var/lib/volumes is the same folder on all of them.
set -euo pipefail

K8S_VERSION=1.34.3
API_IP=10.244.1.1 CLUSTER_CIDR=10.244.0.0/16 SERVICE_CIDR=10.96.0.0/24 API_SERVICE_IP=10.96.0.1
SYNC_FREQUENCY=${SYNC_FREQUENCY:-1m} # as on real clusters; it bounds ConfigMap volume latency
FAKE_DEVICES=${FAKE_DEVICES:-8}
SHOAL_BIN=${SHOAL_BIN:-/opt/shoal/bin}
CONTROLLERS="cpu cpuacct cpuset memory devices freezer blkio pids systemd unified"

die() { echo "kubernetes-testbed: $*" >&2; exit 1; }
[ $# -ge 2 ] || die "usage: $0 install|up|add|lose|run|image|down DIR [ARGS...]"
[ "$(id -u)" = 0 ] || die "needs root"
SELF=$(realpath "$0") ACTION=$1 W=$(realpath -m "$2")
shift 2
case $W/ in
  //|/run/*|/var/lib/*|/var/log/*) die "DIR must not be / or under /run, /var/lib or /var/log" ;;
  *[!A-Za-z0-9_./+-]*) die "DIR may hold only letters, digits and _ . / + -" ;;
esac
S=$W/cluster-state
export KUBECONFIG=$S/kubeconfig KUBECACHEDIR=$S/kubecache
TOOLS=$W/conda/bin:$W/deb/usr/bin:$W/deb/usr/sbin
[ "$ACTION" = run ] || export PATH=$TOOLS:$PATH:/usr/sbin

install_programs() {
  [ ! -e "$W/installed-$K8S_VERSION" ] || return 0
  mkdir -p "$W/deb"
  micromamba create -q -y -p "$W/conda" -c conda-forge kubernetes-{server,node,client}="$K8S_VERSION" \
    etcd=3.4.16 coredns=1.8.4 kubernetes-helm
  (cd "$W/deb"
   apt-get -qq -o DPkg::Lock::Timeout=300 download containerd runc containernetworking-plugins busybox-static
   for deb in *.deb; do dpkg -x "$deb" .; rm "$deb"; done)
  touch "$W/installed-$K8S_VERSION"
}

# The functions below act on this node.
choose_node() { N=$1 NODE=node$1 NODE_IP=10.244.$1.1 POD_CIDR=10.244.$1.0/24; }
choose_node 1

init_pid() { # [N]; fails if that node's first process is gone, or the id now belongs to another
  local pid n=${1:-$N}
  pid=$(cat "$S/node$n/init.pid" 2>/dev/null) &&
    [[ $(tr '\0' ' ' 2>/dev/null <"/proc/$pid/cmdline") == *" _init $W $n " ]] && echo "$pid"
}

enter() { # N NSENTER_FLAGS COMMAND...
  local pid
  pid=$(init_pid "$1") || die "no node$1 is running in $W"
  nsenter -t "$pid" "${@:2}"
}
kc() { enter 1 -n kubectl --request-timeout=10s "$@"; }

wait_for() { # WHAT COMMAND...
  local what=$1 deadline=$((SECONDS + 120))
  shift
  until ("$@") >/dev/null 2>&1; do
    [ $SECONDS -lt $deadline ] || die "timed out waiting for $what; see $W/log"
    sleep 0.3
  done
}

import_image() { # NAME ROOTFS [CMD_JSON]
  local d sum
  d=$(mktemp -d "$S/image.XXXXXX")
  tar -C "$2" --numeric-owner -cf "$d/layer.tar" .
  sum=$(openssl dgst -sha256 -r "$d/layer.tar" | cut -d' ' -f1)
  cat >"$d/config.json" <<E
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=${IMAGE_PATH:-}/usr/local/bin:/usr/sbin:/usr/bin:/bin", "PYTHONPATH=${PYTHONPATH:-}"], "Cmd": ${3:-[\"/bin/sh\"]}},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$sum"]}}
E
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer.tar\"]}]" >"$d/manifest.json"
  tar -C "$d" -cf - . | enter "$N" -n -m -p ctr -n k8s.io images import - >/dev/null
  rm -r "$d"
}

make_images() {
  local r=$S/rootfs/busybox name
  mkdir -p "$r"/{bin,etc,root,tmp}
  chmod 1777 "$r/tmp"
  cp "$W/deb/bin/busybox" "$r/bin/"
  for name in $("$r/bin/busybox" --list); do [ -e "$r/bin/$name" ] || ln "$r/bin/busybox" "$r/bin/$name"; done
  echo 'root:*:0:0::/root:/bin/sh' >"$r/etc/passwd"

  r=$S/rootfs/host
  mkdir -p "$r"/{etc/ssh,root,tmp,run/sshd,var}
  chmod 1777 "$r/tmp"
  ln -s /.host/usr "$r/usr"
  ln -s /.host/etc/alternatives "$r/etc/alternatives"
  ln -s /run "$r/var/run"
  for name in bin sbin lib lib64; do ln -s "usr/$name" "$r/$name"; done
  [ ! -d /etc/openmpi ] || cp -r /etc/openmpi "$r/etc/"
  printf '%s\n' 'root:*:0:0::/root:/bin/bash' 'sshd:*:100:65534::/run/sshd:/bin/false' \
    'user:*:1000:1000::/tmp:/bin/bash' >"$r/etc/passwd"
  printf '%s\n' root:x:0: user:x:1000: nogroup:x:65534: >"$r/etc/group"
  echo 'hosts: files dns' >"$r/etc/nsswitch.conf"
  ssh-keygen -q -t ed25519 -N '' -f "$r/etc/ssh/ssh_host_ed25519_key"
  echo 'StrictModes no' >"$r/etc/ssh/sshd_config" # A Secret's folder is writable by all.
}

import_images() {
  import_image testbed.invalid/pause:1 "$S/rootfs/busybox" '["/bin/sleep", "2147483647"]'
  import_image testbed.invalid/busybox:1 "$S/rootfs/busybox"
  import_image testbed.invalid/host:1 "$S/rootfs/host"
  IMAGE_PATH=$SHOAL_BIN: import_image testbed.invalid/shoal:1 "$S/rootfs/host"
}

make_certificates() (
  mkdir -m 700 "$S/pki"
  cd "$S/pki"
  new() { openssl req -x509 -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -keyout "$1.key" -out "$1.crt" -subj "$2" "${@:3}" 2>>"$W/log/openssl.log"; }
  leaf=(-CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE)
  new ca /CN=testbed-ca -addext keyUsage=critical,keyCertSign
  new admin /O=system:masters/CN=admin "${leaf[@]}" -addext extendedKeyUsage=clientAuth
  new server /CN=testbed "${leaf[@]}" -addext extendedKeyUsage=serverAuth -addext \
    "subjectAltName=$(printf 'IP:10.244.%d.1,' {1..9})IP:$API_SERVICE_IP,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  openssl ecparam -name prime256v1 -genkey -noout -out sa.key
)

make_configuration() { # SHARED_DIR...
  cat >"$KUBECONFIG" <<E
apiVersion: v1
kind: Config
current-context: testbed
contexts: [{name: testbed, context: {cluster: testbed, user: admin}}]
clusters: [{name: testbed, cluster: {server: "https://$API_IP:6443", certificate-authority: $S/pki/ca.crt}}]
users: [{name: admin, user: {client-certificate: $S/pki/admin.crt, client-key: $S/pki/admin.key}}]
E
  chmod 600 "$KUBECONFIG"
  # Mounts in the base spec reach every container, so pod specs need no hostPath volumes.
  # ctr's template also has a tmpfs on /run and a 1024 open-file limit, which pods normally lack.
  ctr -n k8s.io oci spec | python3 -c '
import json, sys
spec = json.load(sys.stdin)
del spec["process"]["rlimits"]
binds = [(d, "/.host" + d) for d in ("/usr", "/etc/alternatives")] + [(d, d) for d in sys.argv[1:]]
spec["mounts"] = [m for m in spec["mounts"] if m["destination"] != "/run"] + [
    {"type": "bind", "source": s, "destination": d, "options": ["bind", "ro"]} for s, d in binds]
json.dump(spec, sys.stdout)' "$@" >"$S/base-spec.json"
  cat >"$S/Corefile" <<E
cluster.local in-addr.arpa {
  bind $API_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG testbed
    pods insecure
  }
}
. {
  bind $API_IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
E
}

configure_node() {
  mkdir -p "$S/$NODE"/{cni,lib/volumes,sysctl} "$S/volumes" "$W/log/$NODE/var"
  cat >"$S/$NODE/cni/10-bridge.conflist" <<E
{"cniVersion": "1.0.0", "name": "testbed", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "ipMasq": false, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "gateway": "$NODE_IP"}}]}
E
  cat >"$S/$NODE/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "testbed.invalid/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$W/deb/usr/lib/cni"
conf_dir = "$S/$NODE/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$S/base-spec.json"
E
  cat >"$S/$NODE/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $NODE_IP
tlsCertFile: $S/pki/server.crt
tlsPrivateKeyFile: $S/pki/server.key
authentication: {x509: {clientCAFile: $S/pki/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: $(($(cat /proc/self/oom_score_adj) + 1))
protectKernelDefaults: true
makeIPTablesUtilChains: false
clusterDNS: [$API_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/flex
syncFrequency: $SYNC_FREQUENCY
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
E
}

# Process 1 of a node's namespaces. When it dies, the kernel ends every daemon and pod and drops
# every mount and network device.
node_init() {
  [ $$ = 1 ] || die "_init is internal"
  local c pair name
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
  hostname $NODE
  mount --make-rshared / # unshare made it private first, so nothing propagates to the host
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for c in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/$c"
    case $c in
      unified) mount -t cgroup2 cgroup2 "/sys/fs/cgroup/$c" ;;
      systemd) mount -t cgroup -o none,name=systemd cgroup "/sys/fs/cgroup/$c" ;;
      *) mount -t cgroup -o "$c" cgroup "/sys/fs/cgroup/$c" ;;
    esac
  done
  echo "nameserver $API_IP" >"$S/$NODE/resolv.conf"
  mount --bind "$S/$NODE/resolv.conf" /etc/resolv.conf
  mount -t tmpfs tmpfs /run
  mount --bind "$S/$NODE/lib" /var/lib
  mount --bind "$S/volumes" /var/lib/volumes
  mount --bind "$W/log/$NODE/var" /var/log
  # The kubelet would set these for the whole machine; it gets private copies instead.
  for pair in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${pair%=*}
    echo "${pair#*=}" >"$S/$NODE/sysctl/${name##*/}"
    mount --bind "$S/$NODE/sysctl/${name##*/}" "/proc/sys/$name"
  done
  ip link set lo up
  ip link add cni0 address "02:00:0a:f4:0$N:01" type bridge # fixed, or it changes as pods come and go
  ip addr add "$NODE_IP/${POD_CIDR#*/}" dev cni0
  ip link set cni0 up
  ip route add $SERVICE_CIDR dev cni0
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

  start containerd --config "$S/$NODE/containerd.toml"
  [ "$N" != 1 ] || start_api_server
  wait_for containerd ctr version
  touch "$S/$NODE/containerd-ready"
  wait_for "the API server" kubectl get --raw /readyz
  [ "$N" != 1 ] || start_controllers
  start kubelet --kubeconfig "$KUBECONFIG" --config "$S/$NODE/kubelet.yaml" --node-ip "$NODE_IP"
  wait_for "the node" kubectl get node "$NODE"
  start kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr $CLUSTER_CIDR \
    --conntrack-max-per-core 0 --oom-score-adj "$(cat /proc/self/oom_score_adj)"
  while :; do sleep 3600 & wait $!; done # also reaps orphans
}

start() { "$@" >"$W/log/$NODE/$1.log" 2>&1 & }

start_api_server() {
  start etcd --data-dir /run/etcd --logger zap \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $API_IP --advertise-address $API_IP \
    --tls-cert-file "$S/pki/server.crt" --tls-private-key-file "$S/pki/server.key" \
    --client-ca-file "$S/pki/ca.crt" --authorization-mode RBAC --allow-privileged \
    --service-cluster-ip-range $SERVICE_CIDR --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$S/pki/sa.key" --service-account-signing-key-file "$S/pki/sa.key" \
    --kubelet-client-certificate "$S/pki/admin.crt" --kubelet-client-key "$S/pki/admin.key" \
    --kubelet-certificate-authority "$S/pki/ca.crt" --kubelet-preferred-address-types InternalIP
}

start_controllers() {
  start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file "$S/pki/sa.key" --root-ca-file "$S/pki/ca.crt" \
    --flex-volume-plugin-dir /var/lib/kubelet/flex --kube-api-qps 200 --kube-api-burst 300
  # When a claim is bound, the scheduler may retry its pod before its own cache of claims has the
  # news. It then leaves the pod for five minutes by default, which is longer than a test waits.
  start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --pod-max-in-unschedulable-pods-duration 5s
  start coredns -conf "$S/Corefile"
}

# Moves into new cgroups below the caller's own, so the caller's limits hold for the pods too.
node_launch() {
  local c own dir
  for c in $CONTROLLERS; do
    own=$(awk -F: -v c="$c" '$2 == c || $2 == "name=" c || ($2 == "" && c == "unified") {print $3}' /proc/self/cgroup)
    dir=/sys/fs/cgroup/$c${own%/}/k8s-testbed-$(cksum <<<"$W" | cut -d' ' -f1)-$NODE
    echo "$dir" >>"$S/cgroups"
    mkdir -p "$dir"
    if [ "$c" = cpuset ]; then cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"; cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"; fi
    if [ "$c" = cpu ]; then echo 4096 >"$dir/cpu.shares"; fi # the default is that of one process
    echo $$ >"$dir/cgroup.procs"
  done
  # The host's /proc is still mounted at first, so /proc/self gives init's id as the host sees it.
  exec unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child bash -ec \
    'read -r pid _ </proc/self/stat; echo "$pid" >"$1/init.pid"; mount -t proc proc /proc; exec bash "$2" _init "$3" "$4"' \
    - "$S/$NODE" "$SELF" "$W" "$N"
}

node_is_usable() {
  [ "$(kc get node "$NODE" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}')" = True ]
}
services_work() { enter "$N" -n kubectl --request-timeout=1s --server "https://$API_SERVICE_IP" get --raw /readyz; }

# Once the link has gone, what is sent to the node vanishes without an answer.
link_to_node1() {
  enter 1 -n ip -batch - <<E
link add $NODE type veth peer name uplink netns $(init_pid)
link set $NODE up
route add $POD_CIDR via $NODE_IP dev $NODE onlink src $API_IP
route add blackhole $POD_CIDR metric 1
E
  enter "$N" -n ip -batch - <<E
link set uplink up
route add $CLUSTER_CIDR via $API_IP dev uplink onlink src $NODE_IP
E
}

add_node() {
  local devices="{\"habana.ai/gaudi\": \"$FAKE_DEVICES\", \"nvidia.com/gpu\": \"$FAKE_DEVICES\"}"
  [ ! -e "$S/$NODE" ] || die "there has been a $NODE in this cluster"
  rm -rf "$W/log/$NODE"
  configure_node
  setsid -f bash "$SELF" _launch "$W" "$N" </dev/null >"$W/log/$NODE/init.log" 2>&1
  wait_for containerd test -e "$S/$NODE/containerd-ready"
  [ "$N" = 1 ] || link_to_node1
  import_images
  wait_for "a Ready node" node_is_usable
  kc patch node "$NODE" --subresource status --type merge \
    -p "{\"status\": {\"capacity\": $devices, \"allocatable\": $devices}}" >/dev/null
  wait_for kube-proxy services_work
}

lose_node() {
  enter 1 -n ip link delete "$NODE" # first, so that no peer sees a connection close
  kill -KILL "$(init_pid)"
}

up() {
  local c dir shared=()
  ! init_pid >/dev/null || die "a cluster is already running in $W"
  for c in $CONTROLLERS; do
    [ -d "/sys/fs/cgroup/$c" ] && [ ! -L "/sys/fs/cgroup/$c" ] || die "needs hybrid cgroups with $c mounted on its own"
  done
  for c in ip nft openssl python3; do command -v $c >/dev/null || die "needs $c"; done
  for dir; do [ -d "$dir" ] || die "not a directory: $dir"; shared+=("$(realpath -s "$dir")"); done
  install_programs
  down
  mkdir -p "$S" "$W/log"
  trap down EXIT
  SECONDS=0
  make_certificates
  make_configuration "${shared[@]}"
  make_images
  add_node
  wait_for "the default service account" kc get serviceaccount/default configmap/kube-root-ca.crt
  wait_for DNS enter 1 -n "$W/deb/bin/busybox" nslookup -type=a kubernetes.default.svc.cluster.local $API_IP
  trap - EXIT
  echo "cluster ready in $SECONDS s; try: $0 run $W kubectl get nodes"
}

remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +; }

down() {
  local n pid dir
  for n in {1..9}; do
    if pid=$(init_pid "$n"); then kill -KILL "$pid"; fi
  done
  if [ -e "$S/cgroups" ]; then
    while read -r dir; do wait_for "$dir to empty" remove_cgroup "$dir"; done <"$S/cgroups"
  fi
  rm -rf --one-file-system "$S"
}

case $ACTION in
  install) install_programs ;;
  up) up "$@" ;;
  add|lose) [[ $* == [2-9] ]] || die "usage: $0 $ACTION DIR N, with N from 2 to 9"
       init_pid >/dev/null || die "no cluster is running in $W"
       choose_node "$1"; "${ACTION}_node" ;;
  down) down ;;
  run) [ $# -ge 1 ] || die "usage: $0 run DIR COMMAND..."
       pid=$(init_pid) || die "no cluster is running in $W"
       PATH=$TOOLS:$PATH exec nsenter -t "$pid" -n "$@" ;;
  image) [ $# = 2 ] || die "usage: $0 image DIR NAME ROOTFS"; import_image "$@" ;;
  _launch) choose_node "$1"; node_launch ;;
  _init) choose_node "$1"; node_init ;;
  *) die "unknown subcommand: $ACTION" ;;
esac
