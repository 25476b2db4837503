package podspec

import "reflect"

// classes sorts the fields of one struct, by their names in a manifest.
type classes struct {
	// implemented fields are honoured, and their own fields classed in turn.
	implemented string
	// ignored fields change nothing that a pod on one machine can observe.
	// No security field is among them.
	ignored string
	refused refusals
}

type refusals map[string]refusal

type refusal struct {
	// except lists the values that ask only for what berth does anyway.
	except string
	advice string
}

// classify returns the classes of a struct that a PodSpec can hold.
func classify(t reflect.Type) classes {
	for _, group := range []func(string) (classes, bool){podClasses, containerClasses, securityClasses, volumeClasses} {
		if class, ok := group(t.Name()); ok {
			return class
		}
	}
	return classes{}
}

func implemented(names string) (classes, bool) { return classes{implemented: names}, true }

func podClasses(name string) (classes, bool) {
	switch name {
	case "PodSpec":
		return classes{
			implemented: `volumes initContainers containers restartPolicy terminationGracePeriodSeconds
				activeDeadlineSeconds dnsPolicy dnsConfig nodeSelector nodeName affinity hostNetwork hostIPC
				securityContext imagePullSecrets hostname hostnameOverride subdomain setHostnameAsFQDN hostAliases os resourceClaims
				resources overhead`,
			ignored: `serviceAccountName serviceAccount automountServiceAccountToken enableServiceLinks schedulerName
				tolerations priorityClassName priority preemptionPolicy topologySpreadConstraints`,
			refused: refusals{
				"ephemeralContainers":   {"", "debug containers cannot be added; use berth exec"},
				"hostPID":               {"", "the pod's processes could not all be stopped; remove it"},
				"shareProcessNamespace": {"false", "one container's processes could not all be stopped; remove it"},
				"hostUsers":             {"true", "pods get no user namespace; remove it, and set securityContext.runAsUser"},
				"readinessGates":        {"", "nothing would set these conditions; use a readinessProbe"},
				"schedulingGates":       {"", "nothing would lift the gates; remove them"},
				"schedulingGroup":       {"", "pods start one by one, not as a group; remove it"},
				"evictionResponders":    {"", "nothing would call the responders; use a preStop hook"},
				"runtimeClassName":      {"", "every pod runs on the default runtime; remove it"},
			},
		}, true
	case "PodResourceClaim":
		return implemented("name resourceClaimName resourceClaimTemplateName")
	case "PodOS":
		return classes{refused: refusals{"name": {"linux", "only Linux pods run; use linux"}}}, true
	case "Affinity":
		return classes{implemented: "nodeAffinity", ignored: "podAffinity podAntiAffinity"}, true
	case "NodeAffinity":
		return classes{
			implemented: "requiredDuringSchedulingIgnoredDuringExecution",
			ignored:     "preferredDuringSchedulingIgnoredDuringExecution",
		}, true
	case "NodeSelector":
		return implemented("nodeSelectorTerms")
	case "NodeSelectorTerm":
		return implemented("matchExpressions matchFields")
	case "NodeSelectorRequirement":
		return implemented("key operator values")
	case "HostAlias":
		return implemented("ip hostnames")
	case "PodDNSConfig":
		return implemented("nameservers searches options")
	case "PodDNSConfigOption", "Sysctl", "HTTPHeader":
		return implemented("name value")
	case "LocalObjectReference":
		return implemented("name")
	}
	return classes{}, false
}

func containerClasses(name string) (classes, bool) {
	switch name {
	case "Container":
		return classes{
			implemented: `name image command args workingDir ports envFrom env resources restartPolicy restartPolicyRules
				volumeMounts volumeDevices livenessProbe readinessProbe startupProbe lifecycle terminationMessagePath
				terminationMessagePolicy imagePullPolicy securityContext stdin stdinOnce tty`,
			ignored: "resizePolicy",
		}, true
	case "ContainerRestartRule":
		return classes{implemented: "exitCodes", refused: refusals{"action": {"Restart RestartAllContainers", "no such action is known; use Restart or RestartAllContainers"}}}, true
	case "ContainerRestartRuleOnExitCodes":
		return implemented("operator values")
	case "ContainerPort":
		return implemented("name hostPort containerPort protocol hostIP")
	case "EnvVar":
		return implemented("name value valueFrom")
	case "EnvVarSource":
		return classes{
			implemented: "fieldRef resourceFieldRef configMapKeyRef secretKeyRef",
			refused:     refusals{"fileKeyRef": {"", "variables are not read from files; use configMapKeyRef or secretKeyRef"}},
		}, true
	case "EnvFromSource":
		return implemented("prefix configMapRef secretRef")
	case "ConfigMapEnvSource", "SecretEnvSource":
		return implemented("optional")
	case "ConfigMapKeySelector", "SecretKeySelector":
		return implemented("key optional")
	case "ObjectFieldSelector":
		return implemented("apiVersion fieldPath")
	case "ResourceFieldSelector":
		return implemented("containerName resource divisor")
	case "ResourceRequirements":
		return implemented("limits requests claims")
	case "ResourceClaim":
		return implemented("name request")
	case "Probe":
		return implemented(`initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold
			terminationGracePeriodSeconds`)
	case "ProbeHandler":
		return implemented("exec httpGet tcpSocket grpc")
	case "ExecAction":
		return implemented("command")
	case "HTTPGetAction":
		return classes{
			implemented: "path port host scheme httpHeaders",
			refused:     refusals{"protocol": {"HTTP1", "probes and hooks speak HTTP/1.1; remove it"}},
		}, true
	case "TCPSocketAction":
		return implemented("port host")
	case "GRPCAction":
		return classes{
			implemented: "port service",
			refused:     refusals{"mode": {"Plaintext", "gRPC probes do not use TLS; use an exec probe"}},
		}, true
	case "SleepAction":
		return implemented("seconds")
	case "Lifecycle":
		return classes{
			implemented: "postStart preStop",
			refused:     refusals{"stopSignal": {"", "the image chooses the signal; set its STOPSIGNAL, or use a preStop hook"}},
		}, true
	case "LifecycleHandler":
		return classes{
			implemented: "exec httpGet sleep",
			refused:     refusals{"tcpSocket": {"", "such a hook always fails, in Kubernetes too; use exec, httpGet or sleep"}},
		}, true
	}
	return classes{}, false
}

func securityClasses(name string) (classes, bool) {
	const both = "runAsUser runAsGroup runAsNonRoot seccompProfile appArmorProfile seLinuxOptions "
	seLinux := refusal{"", "SELinux labels are not applied; remove it"}
	windows := refusal{"{}", "only Linux pods run; remove it"}
	switch name {
	case "PodSecurityContext":
		return classes{
			implemented: both + "supplementalGroups fsGroup fsGroupChangePolicy sysctls",
			refused: refusals{
				"seLinuxChangePolicy":      seLinux,
				"windowsOptions":           windows,
				"supplementalGroupsPolicy": {"Merge", "the image's groups are always added; use Merge"},
			},
		}, true
	case "SecurityContext":
		return classes{
			implemented: both + "capabilities privileged readOnlyRootFilesystem allowPrivilegeEscalation",
			refused: refusals{
				"windowsOptions": windows,
				"procMount":      {"Default", "an unmasked /proc needs a user namespace; use Default"},
			},
		}, true
	case "SELinuxOptions":
		// The lowest level, with no category, sets a container apart from nothing.
		return classes{refused: refusals{"user": seLinux, "role": seLinux, "type": seLinux, "level": {"s0", seLinux.advice}}}, true
	case "Capabilities":
		return implemented("add drop")
	case "SeccompProfile", "AppArmorProfile":
		return implemented("type localhostProfile")
	}
	return classes{}, false
}

func volumeClasses(name string) (classes, bool) {
	owner := refusal{"", "files get no owner of their own; use securityContext.fsGroup"}
	switch name {
	case "Volume":
		return implemented("name")
	case "VolumeSource":
		return classes{
			implemented: "emptyDir hostPath configMap secret downwardAPI projected persistentVolumeClaim ephemeral",
			refused:     otherVolumeTypes(),
		}, true
	case "VolumeMount":
		return classes{
			implemented: "name readOnly mountPath subPath subPathExpr mountPropagation",
			refused: refusals{
				"recursiveReadOnly": {"Disabled IfPossible", "mounts below the volume would stay writable; use IfPossible"},
				"bindMountOptions":  {"", "the options would not be applied; use a StorageClass's mountOptions"},
			},
		}, true
	case "VolumeDevice":
		return implemented("name devicePath")
	case "EmptyDirVolumeSource":
		return classes{
			implemented: "medium sizeLimit",
			refused: refusals{
				"mode": {"", "an emptyDir always has mode 0777; remove it"},
			},
		}, true
	case "HostPathVolumeSource":
		return implemented("path type")
	case "SecretVolumeSource":
		return classes{implemented: "secretName items defaultMode optional", refused: refusals{"defaultUser": owner}}, true
	case "ConfigMapVolumeSource":
		return classes{implemented: "items defaultMode optional", refused: refusals{"defaultUser": owner}}, true
	case "DownwardAPIVolumeSource":
		return classes{implemented: "items defaultMode", refused: refusals{"defaultUser": owner}}, true
	case "ProjectedVolumeSource":
		return classes{implemented: "sources defaultMode", refused: refusals{"defaultUser": owner}}, true
	case "KeyToPath":
		return classes{implemented: "key path mode", refused: refusals{"user": owner}}, true
	case "DownwardAPIVolumeFile":
		return classes{implemented: "path fieldRef resourceFieldRef mode", refused: refusals{"user": owner}}, true
	case "VolumeProjection":
		return classes{
			implemented: "secret configMap downwardAPI",
			refused: refusals{
				"serviceAccountToken": {"", "no API server issues tokens; mount a Secret"},
				"clusterTrustBundle":  {"", "no API server holds trust bundles; mount a ConfigMap"},
				"podCertificate":      {"", "no API server issues certificates; mount a Secret"},
			},
		}, true
	case "SecretProjection", "ConfigMapProjection":
		return implemented("items optional")
	case "DownwardAPIProjection":
		return implemented("items")
	case "PersistentVolumeClaimVolumeSource":
		return implemented("claimName readOnly")
	case "EphemeralVolumeSource":
		return implemented("volumeClaimTemplate")
	case "PersistentVolumeClaimTemplate":
		return implemented("metadata spec")
	case "PersistentVolumeClaimSpec":
		return classes{
			implemented: "accessModes resources storageClassName volumeMode dataSource dataSourceRef",
			refused: refusals{
				"selector":                  {"{}", "volumes have no labels; remove it, or name a volume with volumeName"},
				"volumeName":                {"", "a template makes a new volume for each pod; remove it, or use a claim of its own"},
				"volumeAttributesClassName": {"", "volumes have no attributes to change; remove it"},
			},
		}, true
	case "TypedLocalObjectReference":
		return implemented("apiGroup kind name")
	case "TypedObjectReference":
		return classes{implemented: "apiGroup kind name", refused: refusals{"namespace": {"", "a data source is in its claim's namespace; remove it"}}}, true
	case "VolumeResourceRequirements":
		return implemented("requests limits")
	}
	return classes{}, false
}

func otherVolumeTypes() refusals {
	types := refusals{
		"gitRepo": {"", "repositories are not cloned; clone into an emptyDir from an init container"},
		"image":   {"", "images are not mounted; copy the files into an emptyDir from an init container"},
		"csi":     {"", "CSI volumes cannot be inline; use ephemeral or persistentVolumeClaim"},
	}
	for _, name := range []string{
		"awsElasticBlockStore", "azureDisk", "azureFile", "cephfs", "cinder", "fc", "flexVolume", "flocker",
		"gcePersistentDisk", "glusterfs", "iscsi", "nfs", "photonPersistentDisk", "portworxVolume", "quobyte",
		"rbd", "scaleIO", "storageos", "vsphereVolume",
	} {
		types[name] = refusal{"", "this type of volume is not mounted; use a persistentVolumeClaim, or mount it on the host and use hostPath"}
	}
	return types
}
