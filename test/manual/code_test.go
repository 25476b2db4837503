package manual_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const architecture = "docs/concepts/architecture.md"

var (
	// codeSpan is inline code, with the Go file that it links to, if any.
	codeSpan = regexp.MustCompile("`([^`]+)`(?:\\]\\(([^)]+\\.go)\\))?")
	// goName is package.Name or package.Type.Member, unless it is a file's name or an object's field.
	goName     = regexp.MustCompile(`^[a-z]\w*(\.\w+){1,2}$`)
	notGoName  = regexp.MustCompile(`^(spec|status)\.|\.(go|txt|json|yaml)$`)
	sourcePath = regexp.MustCompile(`^(api|cmd|examples|internal|kubelet|scripts|test)/[\w./-]+$`)
)

// declarations returns the files that declare each function, type, method and field of the product, by its goName.
func declarations() map[string][]string {
	files := map[string][]string{}
	for _, path := range glob("*/*.go", "*/*/*.go", "*/*/*/*.go", "*/*/*/*/*.go") {
		if strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "bin/") {
			continue
		}
		file := must(parser.ParseFile(token.NewFileSet(), path, read(path), parser.SkipObjectResolution))
		add := func(parts ...string) {
			name := file.Name.Name + "." + strings.Join(parts, ".")
			files[name] = append(files[name], path)
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.FuncDecl:
				add(append(receiver(node), node.Name.Name)...)
			case *ast.TypeSpec:
				add(node.Name.Name)
				for _, name := range members(node) {
					add(node.Name.Name, name)
				}
			}
		}
	}
	return files
}

// receiver returns the name of a method's type, or nothing for a function.
func receiver(f *ast.FuncDecl) []string {
	if f.Recv != nil {
		for node := range ast.Preorder(f.Recv.List[0].Type) {
			if name, ok := node.(*ast.Ident); ok {
				return []string{name.Name}
			}
		}
	}
	return nil
}

// members returns a struct's fields, or an interface's methods.
func members(spec *ast.TypeSpec) (names []string) {
	var fields []*ast.Field
	switch t := spec.Type.(type) {
	case *ast.StructType:
		fields = t.Fields.List
	case *ast.InterfaceType:
		fields = t.Methods.List
	}
	for _, field := range fields {
		for _, name := range field.Names {
			names = append(names, name.Name)
		}
	}
	return names
}

// missingCode returns the paths and Go names in a page's text that do not exist, or not in the file that they link to.
func missingCode(page, text string, declared map[string][]string) (missing []string) {
	for _, match := range codeSpan.FindAllStringSubmatch(text, -1) {
		code, target := match[1], match[2]
		found := true
		if sourcePath.MatchString(code) {
			found = glob(code) != nil
		} else if goName.MatchString(code) && !notGoName.MatchString(code) {
			found = declared[code] != nil && (target == "" || slices.Contains(declared[code], filepath.Join(filepath.Dir(page), target)))
		}
		if !found {
			missing = append(missing, code)
		}
	}
	return missing
}

func TestTheCodeThatTheContributorsPagesNameExists(t *testing.T) {
	declared := declarations()
	const sample = "`internal/gone` `gone.Fit` `ledger.Ledger.Gone` [`placement.Fit`](../../cmd/berth/main.go) `placement.Fit` `internal/model` `spec.erase`"
	if got, want := missingCode(architecture, sample, declared), []string{"internal/gone", "gone.Fit", "ledger.Ledger.Gone", "placement.Fit"}; !slices.Equal(got, want) {
		t.Errorf("of the sample, %q are missing, want %q", got, want)
	}
	for _, page := range glob(architecture, "docs/contributing/*.md") {
		for _, code := range missingCode(page, prose(page), declared) {
			t.Errorf("%s: %s does not exist, or has moved to another file", page, code)
		}
	}
}

func TestThePictureOfTheLayersHasEveryFolder(t *testing.T) {
	var drawn []string
	for _, match := range regexp.MustCompile(`(?m)(?:│|^ ) ([a-z]+)  +[a-z]`).FindAllStringSubmatch(fenced.FindString(read(architecture)), -1) {
		drawn = append(drawn, "internal/"+match[1])
	}
	if slices.Sort(drawn); !slices.Equal(drawn, glob("internal/*")) {
		t.Errorf("%s draws %q, but the folders are %q", architecture, drawn, glob("internal/*"))
	}
}
