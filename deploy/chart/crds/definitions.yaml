apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticjobs.shoal.dev
spec:
  group: shoal.dev
  scope: Namespaced
  names:
    kind: ElasticJob
    plural: elasticjobs
    categories:
    - shoal
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z0-9-]{1,49}$
          spec:
            type: object
            properties:
              command:
                type: array
                items:
                  type: string
                  maxLength: 16384
                minItems: 1
                maxItems: 256
                description: An argument list, or one line for sh.
              etjob:
                type: boolean
                description: The command runs once, and calls horovodrun or torchrun.
              image:
                type: string
                description: It must hold Shoal, with the kubernetes extra.
              workers:
                type: integer
                minimum: 1
                maximum: 10000
                description: How many there are to be.
                default: 1
              minWorkers:
                type: integer
                minimum: 1
                maximum: 10000
                description: With fewer, the job waits. It lets a plain program be
                  resized.
              maxWorkers:
                type: integer
                minimum: 1
                maximum: 10000
                description: The limit for scaling out.
                default: 1000
              autoscale:
                type: boolean
                description: The job finds its own size, and workers is where it begins.
              gpus:
                type: integer
                minimum: 0
                maximum: 256
                description: Devices per worker, with one process on each.
              gpuResource:
                type: string
                description: What the cluster calls them. By default nvidia.com/gpu.
              procs:
                type: integer
                minimum: 1
                maximum: 256
                description: CPU processes per worker.
              shards:
                type: integer
                minimum: 1
                maximum: 256
                description: Processes that shard one replica of the model.
              cpu:
                x-kubernetes-int-or-string: true
                description: Cores per worker.
              memory:
                x-kubernetes-int-or-string: true
                description: Memory per worker.
              env:
                type: object
                additionalProperties:
                  type: string
                description: Variables for the command. `shoal apply` moves them to
                  a Secret.
              workingDir:
                type: string
                description: Where the command runs. By default the image's own.
              outputDir:
                type: string
                description: A folder on a shared volume, or a URL. By default in
                  the launcher.
              maxRestarts:
                type: integer
                minimum: 0
                description: Recoveries in a row with no step between them.
              livenessTimeout:
                x-kubernetes-int-or-string: true
                pattern: ^(\d+(\.\d+)?(ms|[smhd])?)+$
                description: A worker that is silent for longer is dropped.
              stepTimeout:
                x-kubernetes-int-or-string: true
                pattern: ^(\d+(\.\d+)?(ms|[smhd])?)+$
                description: A replica that is stuck for longer is replaced.
              suspend:
                type: boolean
                description: Stop between steps with a checkpoint, and free the workers.
              ttlSecondsAfterFinished:
                type: integer
                minimum: 0
                description: Delete the job, and its files, this long after.
              storage:
                x-kubernetes-int-or-string: true
                description: The size of the launcher's volume; 0 for none.
              preemptiblePriorityClassName:
                type: string
                description: For the workers above the minimum.
              template:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                title: PodTemplateSpec
                description: A worker's pod. Shoal runs in its first container.
              launcherTemplate:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                title: PodTemplateSpec
                description: By default a worker's, without its resources.
              launcherResources:
                type: object
                additionalProperties:
                  x-kubernetes-int-or-string: true
                description: The launcher's, as both request and limit.
              bundleSecrets:
                type: array
                items:
                  type: string
                description: Secrets with the files that `shoal submit` sent.
              bundle:
                type: array
                items:
                  type: string
                description: ConfigMaps with such files.
              uploadsPayload:
                type: boolean
                description: The launcher awaits a large function or model from Python.
              checkedEdit:
                type: string
                description: '`shoal apply` changes it with each edit that it has
                  checked.'
            required:
            - command
            x-kubernetes-validations:
            - rule: '(has(self.minWorkers) ? self.minWorkers : 1) <= self.workers
                && self.workers <= self.maxWorkers'
              message: workers must be from minWorkers to maxWorkers
            - rule: has(self.image) || has(self.template)
              message: an image is needed
            - rule: '(has(self.command) ? has(oldSelf.command) && self.command ==
                oldSelf.command : !has(oldSelf.command))'
              message: command cannot be changed; delete the job, and submit it again
            - rule: '(has(self.etjob) ? has(oldSelf.etjob) && self.etjob == oldSelf.etjob
                : !has(oldSelf.etjob))'
              message: etjob cannot be changed; delete the job, and submit it again
            - rule: '(has(self.image) ? has(oldSelf.image) && self.image == oldSelf.image
                : !has(oldSelf.image))'
              message: image cannot be changed; delete the job, and submit it again
            - rule: '(has(self.maxWorkers) ? has(oldSelf.maxWorkers) && self.maxWorkers
                == oldSelf.maxWorkers : !has(oldSelf.maxWorkers))'
              message: maxWorkers cannot be changed; delete the job, and submit it
                again
            - rule: '(has(self.autoscale) ? has(oldSelf.autoscale) && self.autoscale
                == oldSelf.autoscale : !has(oldSelf.autoscale))'
              message: autoscale cannot be changed; delete the job, and submit it
                again
            - rule: '(has(self.gpus) ? has(oldSelf.gpus) && self.gpus == oldSelf.gpus
                : !has(oldSelf.gpus))'
              message: gpus cannot be changed; delete the job, and submit it again
            - rule: '(has(self.procs) ? has(oldSelf.procs) && self.procs == oldSelf.procs
                : !has(oldSelf.procs))'
              message: procs cannot be changed; delete the job, and submit it again
            - rule: '(has(self.shards) ? has(oldSelf.shards) && self.shards == oldSelf.shards
                : !has(oldSelf.shards))'
              message: shards cannot be changed; delete the job, and submit it again
            - rule: '(has(self.outputDir) ? has(oldSelf.outputDir) && self.outputDir
                == oldSelf.outputDir : !has(oldSelf.outputDir))'
              message: outputDir cannot be changed; delete the job, and submit it
                again
            - rule: '(has(self.minWorkers) ? self.minWorkers : 1) == (has(oldSelf.minWorkers)
                ? oldSelf.minWorkers : 1)'
              message: minWorkers cannot be changed; delete the job, and submit it
                again
            - rule: 'has(self.storage) ? has(oldSelf.storage) && string(self.storage)
                == string(oldSelf.storage) : !has(oldSelf.storage)'
              message: storage cannot be changed; delete the job, and submit it again
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              phase:
                type: string
              replicas:
                type: integer
                minimum: 0
              selector:
                type: string
              job:
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  status:
                    type: string
        required:
        - spec
        x-kubernetes-validations:
        - rule: 'has(self.spec.checkedEdit) && !(has(self.spec.checkedEdit) ? has(oldSelf.spec.checkedEdit)
            && self.spec.checkedEdit == oldSelf.spec.checkedEdit : !has(oldSelf.spec.checkedEdit))
            || has(self.spec.etjob) && self.spec.etjob || !(has(oldSelf.status) &&
            has(oldSelf.status.job) && has(oldSelf.status.job.status) && oldSelf.status.job.status
            in [''PENDING'', ''RUNNING'', ''SCALING'']) || (has(self.spec.env) ? has(oldSelf.spec.env)
            && self.spec.env == oldSelf.spec.env : !has(oldSelf.spec.env)) && (has(self.spec.template)
            ? has(oldSelf.spec.template) && self.spec.template == oldSelf.spec.template
            : !has(oldSelf.spec.template)) && (has(self.spec.workingDir) ? has(oldSelf.spec.workingDir)
            && self.spec.workingDir == oldSelf.spec.workingDir : !has(oldSelf.spec.workingDir))
            && (has(self.spec.bundle) ? has(oldSelf.spec.bundle) && self.spec.bundle
            == oldSelf.spec.bundle : !has(oldSelf.spec.bundle)) && (has(self.spec.bundleSecrets)
            ? has(oldSelf.spec.bundleSecrets) && self.spec.bundleSecrets == oldSelf.spec.bundleSecrets
            : !has(oldSelf.spec.bundleSecrets)) && (has(self.spec.maxRestarts) ? has(oldSelf.spec.maxRestarts)
            && self.spec.maxRestarts == oldSelf.spec.maxRestarts : !has(oldSelf.spec.maxRestarts))
            && (has(self.spec.livenessTimeout) ? has(oldSelf.spec.livenessTimeout)
            && self.spec.livenessTimeout == oldSelf.spec.livenessTimeout : !has(oldSelf.spec.livenessTimeout))
            && (has(self.spec.stepTimeout) ? has(oldSelf.spec.stepTimeout) && self.spec.stepTimeout
            == oldSelf.spec.stepTimeout : !has(oldSelf.spec.stepTimeout))'
          message: a change to env, template, workingDir, bundle, bundleSecrets, maxRestarts,
            livenessTimeout, stepTimeout would not reach a running job's pods; suspend
            it first (`shoal apply` can change a template's placement)
        - rule: 'has(self.spec.checkedEdit) && !(has(self.spec.checkedEdit) ? has(oldSelf.spec.checkedEdit)
            && self.spec.checkedEdit == oldSelf.spec.checkedEdit : !has(oldSelf.spec.checkedEdit))
            || !(has(self.spec.etjob) && self.spec.etjob) || (has(self.spec.env) ?
            has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !has(oldSelf.spec.env))
            && (has(self.spec.template) ? has(oldSelf.spec.template) && self.spec.template
            == oldSelf.spec.template : !has(oldSelf.spec.template)) && (has(self.spec.workingDir)
            ? has(oldSelf.spec.workingDir) && self.spec.workingDir == oldSelf.spec.workingDir
            : !has(oldSelf.spec.workingDir)) && (has(self.spec.bundle) ? has(oldSelf.spec.bundle)
            && self.spec.bundle == oldSelf.spec.bundle : !has(oldSelf.spec.bundle))
            && (has(self.spec.bundleSecrets) ? has(oldSelf.spec.bundleSecrets) &&
            self.spec.bundleSecrets == oldSelf.spec.bundleSecrets : !has(oldSelf.spec.bundleSecrets))
            && (has(self.spec.maxRestarts) ? has(oldSelf.spec.maxRestarts) && self.spec.maxRestarts
            == oldSelf.spec.maxRestarts : !has(oldSelf.spec.maxRestarts)) && (has(self.spec.livenessTimeout)
            ? has(oldSelf.spec.livenessTimeout) && self.spec.livenessTimeout == oldSelf.spec.livenessTimeout
            : !has(oldSelf.spec.livenessTimeout)) && (has(self.spec.stepTimeout) ?
            has(oldSelf.spec.stepTimeout) && self.spec.stepTimeout == oldSelf.spec.stepTimeout
            : !has(oldSelf.spec.stepTimeout)) && (has(self.spec.launcherTemplate)
            ? has(oldSelf.spec.launcherTemplate) && self.spec.launcherTemplate ==
            oldSelf.spec.launcherTemplate : !has(oldSelf.spec.launcherTemplate))'
          message: a change to env, template, workingDir, bundle, bundleSecrets, maxRestarts,
            livenessTimeout, stepTimeout or launcherTemplate would not reach an etjob's
            pods; delete the job, and submit it again (`shoal apply` can change a
            template's placement)
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .spec.workers
    - name: Running
      type: integer
      jsonPath: .status.replicas
    - name: Step
      type: integer
      jsonPath: .status.job.step
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mpijobs.kubeflow.org
spec:
  group: kubeflow.org
  scope: Namespaced
  names:
    kind: MPIJob
    plural: mpijobs
    categories:
    - shoal
  versions:
  - name: v2beta1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z][a-z0-9-]{0,50}$
          spec:
            type: object
            properties:
              slotsPerWorker:
                type: integer
                minimum: 0
                maximum: 1024
              sshAuthMountPath:
                type: string
              mpiImplementation:
                type: string
                enum:
                - OpenMPI
                - Intel
                - MPICH
              launcherCreationPolicy:
                type: string
                enum:
                - AtStartup
                - WaitForWorkersReady
              runLauncherAsWorker:
                type: boolean
              runPolicy:
                type: object
                properties:
                  cleanPodPolicy:
                    type: string
                    enum:
                    - None
                    - Running
                    - All
                  backoffLimit:
                    type: integer
                    minimum: 0
                  activeDeadlineSeconds:
                    type: integer
                    minimum: 0
                  ttlSecondsAfterFinished:
                    type: integer
                    minimum: 0
                  suspend:
                    type: boolean
                  managedBy:
                    type: string
                  schedulingPolicy:
                    type: object
                    properties:
                      minAvailable:
                        type: integer
                        minimum: 0
                      minResources:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      queue:
                        type: string
                      priorityClass:
                        type: string
                      scheduleTimeoutSeconds:
                        type: integer
                        minimum: 0
              mpiReplicaSpecs:
                type: object
                properties:
                  Launcher:
                    type: object
                    properties:
                      replicas:
                        type: integer
                        minimum: 1
                        maximum: 1
                      restartPolicy:
                        type: string
                        enum:
                        - Never
                        - OnFailure
                      template:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        title: PodTemplateSpec
                    required:
                    - template
                  Worker:
                    type: object
                    properties:
                      replicas:
                        type: integer
                        minimum: 1
                        maximum: 10000
                      restartPolicy:
                        type: string
                        enum:
                        - Never
                        - OnFailure
                      template:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        title: PodTemplateSpec
                    required:
                    - template
                    - replicas
                required:
                - Launcher
            required:
            - mpiReplicaSpecs
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
            properties:
              phase:
                type: string
              replicas:
                type: integer
                minimum: 0
              selector:
                type: string
        required:
        - spec
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.mpiReplicaSpecs.Worker.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .spec.mpiReplicaSpecs.Worker.replicas
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
