# Three nodes on one machine, each with a third of one data set:
#   DATA_FOLDER=$PWD/data docker compose -f deploy/docker/compose.yaml up --build --detach
name: moniqua

x-container: &container
  image: moniqua
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-data: &data ${DATA_FOLDER:?set it to the absolute path of the folder that holds your data}:/data:ro

x-node: &node
  <<: *container
  restart: on-failure
  stop_grace_period: 5m
  depends_on:
    init: {condition: service_completed_successfully}
  environment:
    MONIQUA_JOB: /init/job
    MONIQUA_DATA: /data/${DATA:-train.npz}
    MONIQUA_PEERS: node0,node1,node2
    MONIQUA_THREADS: "1"
    TMPDIR: /var/lib/moniqua # The rows of a large table are kept here, because /tmp is in memory.

services:
  # Makes the job and its token, the first time only.
  init:
    <<: *container
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    entrypoint: [sh, -c, 'test -e /var/lib/moniqua/job/token || exec moniqua "$$@"', sh]
    command:
      - init
      - /var/lib/moniqua/job
      - --model=${MODEL:-mlp}
      - --data=/data/${DATA:-train.npz}
      - --steps=${STEPS:-20000}
      - --set=gossip.min_nodes=3
    healthcheck: {disable: true}
    volumes: [*data, "init:/var/lib/moniqua"]
  node0:
    <<: *node
    command: [start, --name=node0, --shard=0/3]
    volumes: [*data, "init:/init:ro", "node0:/var/lib/moniqua"]
  node1:
    <<: *node
    command: [start, --name=node1, --shard=1/3]
    volumes: [*data, "init:/init:ro", "node1:/var/lib/moniqua"]
  node2:
    <<: *node
    command: [start, --name=node2, --shard=2/3]
    volumes: [*data, "init:/init:ro", "node2:/var/lib/moniqua"]

volumes:
  init:
  node0:
  node1:
  node2:
