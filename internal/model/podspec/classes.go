package podspec

import (
	"reflect"

	"berth.io/berth/api/v1alpha1"
)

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

// classify returns the classes of a struct that a PodSpec can hold. Nobody may change them.
func classify(t reflect.Type) classes { return classesByType[t.Name()] }

// sharedSecurityFields are in both a pod's security context and a container's.
const sharedSecurityFields = "runAsUser runAsGroup runAsNonRoot seccompProfile appArmorProfile seLinuxOptions "

var (
	noWindows   = refusal{"{}", "only Linux pods run; remove it"}
	noFileOwner = refusal{"", "files get no owner of their own; use securityContext.fsGroup"}
)

var classesByType = map[string]classes{
	// The pod.
	"PodSpec": {
		implemented: `volumes initContainers containers restartPolicy terminationGracePeriodSeconds
			activeDeadlineSeconds dnsPolicy dnsConfig nodeSelector nodeName affinity hostNetwork hostIPC
			securityContext imagePullSecrets hostname hostnameOverride subdomain setHostnameAsFQDN hostAliases os resourceClaims
			resources overhead hostPID shareProcessNamespace runtimeClassName`,
		ignored: `serviceAccountName serviceAccount automountServiceAccountToken enableServiceLinks schedulerName
			tolerations priorityClassName priority preemptionPolicy topologySpreadConstraints`,
		refused: refusals{
			"ephemeralContainers": {"", "debug containers cannot be added; use berth exec"},
			"hostUsers":           {"true", "pods get no user namespace; remove it, and set securityContext.runAsUser"},
			"readinessGates":      {"", "nothing would set these conditions; use a readinessProbe"},
			"schedulingGates":     {"", "nothing would lift the gates; remove them"},
			"schedulingGroup":     {"", "pods start one by one, not as a group; remove it"},
			"evictionResponders":  {"", "nothing would call the responders; use a preStop hook"},
		},
	},
	"PodResourceClaim": {implemented: "name resourceClaimName resourceClaimTemplateName"},
	"PodOS":            {refused: refusals{"name": {"linux", "only Linux pods run; use linux"}}},
	"Affinity":         {implemented: "nodeAffinity", ignored: "podAffinity podAntiAffinity"},
	"NodeAffinity": {
		implemented: "requiredDuringSchedulingIgnoredDuringExecution",
		ignored:     "preferredDuringSchedulingIgnoredDuringExecution",
	},
	"NodeSelector":            {implemented: "nodeSelectorTerms"},
	"NodeSelectorTerm":        {implemented: "matchExpressions matchFields"},
	"NodeSelectorRequirement": {implemented: "key operator values"},
	"HostAlias":               {implemented: "ip hostnames"},
	"PodDNSConfig":            {implemented: "nameservers searches options"},
	"PodDNSConfigOption":      {implemented: "name value"},
	"Sysctl":                  {implemented: "name value"},
	"HTTPHeader":              {implemented: "name value"},
	"LocalObjectReference":    {implemented: "name"},

	// Containers.
	"Container": {
		implemented: `name image command args workingDir ports envFrom env resources restartPolicy restartPolicyRules
			volumeMounts volumeDevices livenessProbe readinessProbe startupProbe lifecycle terminationMessagePath
			terminationMessagePolicy imagePullPolicy securityContext stdin stdinOnce tty`,
		ignored: "resizePolicy",
	},
	"ContainerRestartRule":            {implemented: "exitCodes", refused: refusals{"action": {"Restart RestartAllContainers", "no such action is known; use Restart or RestartAllContainers"}}},
	"ContainerRestartRuleOnExitCodes": {implemented: "operator values"},
	"ContainerPort":                   {implemented: "name hostPort containerPort protocol hostIP"},
	"EnvVar":                          {implemented: "name value valueFrom"},
	"EnvVarSource": {
		implemented: "fieldRef resourceFieldRef configMapKeyRef secretKeyRef",
		refused:     refusals{"fileKeyRef": {"", "variables are not read from files; use configMapKeyRef or secretKeyRef"}},
	},
	"EnvFromSource":         {implemented: "prefix configMapRef secretRef"},
	"ConfigMapEnvSource":    {implemented: "optional"},
	"SecretEnvSource":       {implemented: "optional"},
	"ConfigMapKeySelector":  {implemented: "key optional"},
	"SecretKeySelector":     {implemented: "key optional"},
	"ObjectFieldSelector":   {implemented: "apiVersion fieldPath"},
	"ResourceFieldSelector": {implemented: "containerName resource divisor"},
	"ResourceRequirements":  {implemented: "limits requests claims"},
	"ResourceClaim":         {implemented: "name request"},
	"Probe": {implemented: `initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold
		terminationGracePeriodSeconds`},
	"ProbeHandler": {implemented: "exec httpGet tcpSocket grpc"},
	"ExecAction":   {implemented: "command"},
	"HTTPGetAction": {
		implemented: "path port host scheme httpHeaders",
		refused:     refusals{"protocol": {"HTTP1", "probes and hooks speak HTTP/1.1; remove it"}},
	},
	"TCPSocketAction": {implemented: "port host"},
	"GRPCAction": {
		implemented: "port service",
		refused:     refusals{"mode": {"Plaintext", "gRPC probes do not use TLS; use an exec probe"}},
	},
	"SleepAction": {implemented: "seconds"},
	"Lifecycle": {
		implemented: "postStart preStop",
		refused:     refusals{"stopSignal": {"", "the image chooses the signal; set its STOPSIGNAL, or use a preStop hook"}},
	},
	"LifecycleHandler": {
		implemented: "exec httpGet sleep",
		refused:     refusals{"tcpSocket": {"", "such a hook always fails, in Kubernetes too; use exec, httpGet or sleep"}},
	},

	// Security.
	"PodSecurityContext": {
		implemented: sharedSecurityFields + "supplementalGroups fsGroup fsGroupChangePolicy sysctls seLinuxChangePolicy",
		refused: refusals{
			"windowsOptions":           noWindows,
			"supplementalGroupsPolicy": {"Merge", "the image's groups are always added; use Merge"},
		},
	},
	"SecurityContext": {
		implemented: sharedSecurityFields + "capabilities privileged readOnlyRootFilesystem allowPrivilegeEscalation",
		refused: refusals{
			"windowsOptions": noWindows,
			"procMount":      {"Default", "an unmasked /proc needs a user namespace; use Default"},
		},
	},
	"SELinuxOptions":  {implemented: "user role type level"},
	"Capabilities":    {implemented: "add drop"},
	"SeccompProfile":  {implemented: "type localhostProfile"},
	"AppArmorProfile": {implemented: "type localhostProfile"},

	// Volumes and claims.
	"Volume": {implemented: "name"},
	"VolumeSource": {
		implemented: "emptyDir hostPath nfs configMap secret downwardAPI projected persistentVolumeClaim ephemeral csi",
		refused:     otherVolumeTypes(),
	},
	"VolumeMount": {
		implemented: "name readOnly mountPath subPath subPathExpr mountPropagation",
		refused: refusals{
			"recursiveReadOnly": {"Disabled IfPossible", "mounts below the volume would stay writable; use IfPossible"},
			"bindMountOptions":  {"", "the options would not be applied; use a StorageClass's mountOptions"},
		},
	},
	"VolumeDevice": {implemented: "name devicePath"},
	"EmptyDirVolumeSource": {
		implemented: "medium sizeLimit",
		refused: refusals{
			"mode": {"", "an emptyDir always has mode 0777; remove it"},
		},
	},
	"CSIVolumeSource": {
		refused: refusals{
			"driver":               {v1alpha1.FuseDriverName, "only " + v1alpha1.FuseDriverName + " has inline volumes; name that to share a FUSE mount, or use ephemeral or persistentVolumeClaim"},
			"readOnly":             {"false", "no container could mount in it; give the FUSE program the option ro"},
			"fsType":               {"", "a FUSE volume has no filesystem of its own; remove it"},
			"volumeAttributes":     {"", "a FUSE volume has no attributes; remove them"},
			"nodePublishSecretRef": {"", "a FUSE volume takes no Secret; give it to the container that mounts"},
		},
	},
	"HostPathVolumeSource":    {implemented: "path type"},
	"NFSVolumeSource":         {implemented: "server path readOnly"},
	"SecretVolumeSource":      {implemented: "secretName items defaultMode optional", refused: refusals{"defaultUser": noFileOwner}},
	"ConfigMapVolumeSource":   {implemented: "items defaultMode optional", refused: refusals{"defaultUser": noFileOwner}},
	"DownwardAPIVolumeSource": {implemented: "items defaultMode", refused: refusals{"defaultUser": noFileOwner}},
	"ProjectedVolumeSource":   {implemented: "sources defaultMode", refused: refusals{"defaultUser": noFileOwner}},
	"KeyToPath":               {implemented: "key path mode", refused: refusals{"user": noFileOwner}},
	"DownwardAPIVolumeFile":   {implemented: "path fieldRef resourceFieldRef mode", refused: refusals{"user": noFileOwner}},
	"VolumeProjection": {
		implemented: "secret configMap downwardAPI",
		refused: refusals{
			"serviceAccountToken": {"", "no API server issues tokens; mount a Secret"},
			"clusterTrustBundle":  {"", "no API server holds trust bundles; mount a ConfigMap"},
			"podCertificate":      {"", "no API server issues certificates; mount a Secret"},
		},
	},
	"SecretProjection":                  {implemented: "items optional"},
	"ConfigMapProjection":               {implemented: "items optional"},
	"DownwardAPIProjection":             {implemented: "items"},
	"PersistentVolumeClaimVolumeSource": {implemented: "claimName readOnly"},
	"EphemeralVolumeSource":             {implemented: "volumeClaimTemplate"},
	"PersistentVolumeClaimTemplate":     {implemented: "metadata spec"},
	"PersistentVolumeClaimSpec": {
		implemented: "accessModes resources storageClassName volumeMode dataSource dataSourceRef",
		refused: refusals{
			"selector":                  {"{}", "volumes have no labels; remove it, or name a volume with volumeName"},
			"volumeName":                {"", "a template makes a new volume for each pod; remove it, or use a claim of its own"},
			"volumeAttributesClassName": {"", "volumes have no attributes to change; remove it"},
		},
	},
	"TypedLocalObjectReference":  {implemented: "apiGroup kind name"},
	"TypedObjectReference":       {implemented: "apiGroup kind name", refused: refusals{"namespace": {"", "a data source is in its claim's namespace; remove it"}}},
	"VolumeResourceRequirements": {implemented: "requests limits"},
}

func otherVolumeTypes() refusals {
	types := refusals{
		"gitRepo": {"", "repositories are not cloned; clone into an emptyDir from an init container"},
		"image":   {"", "images are not mounted; copy the files into an emptyDir from an init container"},
	}
	for _, name := range []string{
		"awsElasticBlockStore", "azureDisk", "azureFile", "cephfs", "cinder", "fc", "flexVolume", "flocker",
		"gcePersistentDisk", "glusterfs", "iscsi", "photonPersistentDisk", "portworxVolume", "quobyte",
		"rbd", "scaleIO", "storageos", "vsphereVolume",
	} {
		types[name] = refusal{"", "this type of volume is not mounted; use a persistentVolumeClaim, or mount it on the host and use hostPath"}
	}
	return types
}
