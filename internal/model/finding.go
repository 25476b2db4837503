package model

// Finding is one thing that an operator should look at.
type Finding struct {
	// Subject is such as "volume pvc-1", "disk wwid:naa.5" or "pool fast".
	Subject string `json:"subject"`
	Problem string `json:"problem"`
}

func (f Finding) String() string { return f.Subject + ": " + f.Problem }

// Repair is one thing that a repair has done.
type Repair struct {
	Subject string `json:"subject"`
	Done    string `json:"done"`
}

// Cause is what puts data at risk. It is an event's reason, and a metric's label.
type Cause string

// The causes.
const (
	CauseDiskFailing       Cause = "DiskFailing"
	CauseDiskMissing       Cause = "DiskMissing"
	CauseFilesystemFilling Cause = "FilesystemFilling"
	CauseThinPoolFilling   Cause = "ThinPoolFilling"
	CauseMoveMismatch      Cause = "MoveMismatch"
)

// Risk is one thing that an operator should see to before data is lost.
type Risk struct {
	Cause Cause
	// Disk is set if a disk is at fault, and Path if that is attached.
	Disk DiskID
	Path string
	// Pool is empty for a disk that only lies beneath a pool.
	Pool    string
	Message string
	// Volumes names those that it threatens, but for snapshots.
	Volumes []string
}

// Ailment is one thing that is wrong with a volume.
type Ailment struct {
	// Reason is one word, for programs.
	Reason, Message string
	// Inaccessible says that the data cannot be reached at all.
	Inaccessible bool
}

// Findings collects what a check finds.
type Findings []Finding

// Add notes those of the problems that are not nil.
func (f *Findings) Add(subject string, problems ...error) {
	for _, problem := range problems {
		if problem != nil {
			*f = append(*f, Finding{subject, problem.Error()})
		}
	}
}
